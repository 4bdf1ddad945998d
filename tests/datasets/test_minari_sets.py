import io
import json
import subprocess

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from modularl_td3.datasets.loading import load_transitions, read_log
from modularl_td3.errors import InputError

minari = pytest.importorskip("minari")
h5py = pytest.importorskip("h5py")
pytestmark = pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*env_spec is None")
BOX = spaces.Box(-2, 2, (1,), np.float64)


@pytest.fixture(autouse=True)
def local_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def episode(observations, actions, terminated=False, truncated=False):
    flags = [[False] * (len(actions) - 1) + [end] for end in (terminated, truncated)]
    return minari.data_collector.EpisodeBuffer(
        observations=observations,
        actions=np.array(actions),
        rewards=list(np.arange(len(actions)) + 0.5),
        terminations=flags[0],
        truncations=flags[1],
    )


def create(episodes, observation_space=BOX, action_space=BOX, **options):
    return minari.create_dataset_from_buffers(
        "rig/test-v0",
        episodes,
        observation_space=observation_space,
        action_space=action_space,
        **options,
    )


def three_episodes(last_action=1.0, **options):
    return create(
        [
            episode(np.array([[0.0], [1], [2]]), [[0.0], [0]], truncated=True),
            episode(np.array([[2.0], [-1]]), [[0.0]], terminated=True, truncated=True),
            episode(np.array([[-1.0], [0], [1]]), [[0], [last_action]]),
        ],
        **options,
    )


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_a_data_set_is_read_by_id_folder_or_object(tmp_path, data_format):
    dataset = three_episodes(data_format=data_format)
    for source in ["rig/test-v0", tmp_path / "rig/test-v0", tmp_path / "rig/test-v0/data", dataset]:
        log = read_log(source)
        rows = log.transitions.flatten_keys().apply(torch.flatten).to_dict()
        assert {key: value.tolist() for key, value in rows.items()} == {
            "observation": [0, 1, 2, -1, 0],
            "action": [0, 0, 0, 0, 1],
            "is_init": [1, 0, 1, 1, 0],
            "next.observation": [1, 2, -1, 0, 1],
            "next.reward": [0.5, 1.5, 0.5, 0.5, 1.5],
            "next.terminated": [0, 0, 1, 0, 0],
            "next.truncated": [0, 1, 0, 0, 1],
            "next.done": [0, 1, 1, 0, 1],
        }
        assert (log.action_low.tolist(), log.action_high.tolist()) == ([-2], [2])
    assert len(load_transitions(dataset.filter_episodes(lambda each: len(each) == 1))) == 1


def test_an_action_beyond_the_declared_bounds_is_named_or_clipped():
    three_episodes(last_action=2.5)
    with pytest.raises(InputError, match=r"episode 2, step 1: 'action' is 2.5, outside"):
        load_transitions("rig/test-v0")
    assert load_transitions("rig/test-v0", clip_actions=True)["action"][-1] == 2


def test_observations_take_the_form_that_make_env_gives_them():
    space = spaces.Dict(
        arm=spaces.Tuple([spaces.Box(-9, 9, (), np.float64), spaces.Discrete(3, start=1)]),
        grid=spaces.Box(0, 9, (2,), np.uint8),
    )
    observations = {"arm": (np.array([0.5, 1.5]), np.array([1, 3])), "grid": np.eye(2, dtype="u1")}
    log = read_log(create([episode(observations, [6])], space, spaces.Discrete(2, start=5)))
    after = log.transitions["next"]
    assert (after["arm", "0"].tolist(), after["arm", "1"].tolist()) == ([[1.5]], [[0, 0, 1]])
    assert (after["arm", "0"].dtype, after["grid"].dtype) == (torch.float32, torch.uint8)
    assert (log.num_actions, log.transitions["action"].tolist()) == (2, [1])


@pytest.mark.parametrize(
    ("observations", "message"),
    [([[0.75], [1]], "has values that its space"), ([[0], [1], [2]], r"have shape \[3, 1\]")],
)
def test_values_that_contradict_the_space_are_named(observations, message):
    dataset = create([episode(np.array(observations), [[0.0]])], spaces.Box(0, 9, (1,), np.uint8))
    with pytest.raises(InputError, match=f"episode 0: .*{message}"):
        load_transitions(dataset)


def test_nothing_is_downloaded(monkeypatch):
    monkeypatch.setattr(minari.storage.hosting, "download_dataset", pytest.fail)
    with pytest.raises(InputError, match="fetch it first: minari download rig/absent-v0"):
        load_transitions("rig/absent-v0")


def test_the_env_spec_is_never_run(tmp_path, monkeypatch):
    three_episodes()
    (tmp_path / "marker.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "rig/test-v0/data/metadata.json"
    metadata = json.loads(path.read_text())
    metadata["env_spec"] = gym.envs.registration.EnvSpec("Rig-v0", "marker:Rig").to_json()
    path.write_text(json.dumps(metadata))
    assert len(load_transitions("rig/test-v0")) == 5
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="does not state its spaces"):
        load_transitions("rig/test-v0")
    assert not (tmp_path / "ran").exists()


def test_links_to_other_files_and_damage_are_named(tmp_path):
    three_episodes()
    path = tmp_path / "rig/test-v0/data/main_data.hdf5"
    with h5py.File(path, "a") as file:
        file["episode_1/more"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/")
    with pytest.raises(InputError, match=r"'episode_1/more' .* refers to another file"):
        load_transitions("rig/test-v0")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match="Minari cannot read"):
        load_transitions("rig/test-v0")


def test_frames_are_decoded_but_never_by_another_program(tmp_path, monkeypatch):
    from PIL import EpsImagePlugin, Image

    frames = np.full((2, 32, 32, 3), 128, np.uint8)
    create([episode(frames, [[0.0]])], spaces.Box(0, 255, (32, 32, 3), np.uint8))
    assert load_transitions("rig/test-v0")["observation"].tolist() == frames[:1].tolist()

    Image.fromarray(frames[0]).save(postscript := io.BytesIO(), "EPS")
    with h5py.File(tmp_path / "rig/test-v0/data/main_data.hdf5", "a") as file:
        del file["episode_0/observations"]
        file["episode_0/observations"] = [np.frombuffer(postscript.getvalue(), np.uint8)] * 2
    monkeypatch.setattr(EpsImagePlugin, "gs_binary", "gs")
    monkeypatch.setattr(subprocess, "check_call", lambda *_, **__: pytest.fail("it was run"))
    with pytest.raises(InputError, match="Minari cannot read"):
        load_transitions("rig/test-v0")
