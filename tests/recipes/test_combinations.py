"""Goals, cameras, logs, earlier policies and histories, all in one run."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

import modularl_td3 as td3
from modularl_td3.policies.export import export
from tests.recipes.runs import TINY_REPLAY, WINDOW, assert_same_run
from tests.recipes.test_goals import SPACE, Reach

pytestmark = pytest.mark.filterwarnings("error:A step's reward", "error:No phase")

SETTINGS = TINY_REPLAY | {"encoder_channels": 2, "encoder_size": 4, "hindsight": 2, "n_steps": 3}
SETTINGS |= {"gamma": 0.5, "image_shift": 0}
ONLINE = {"num_envs": 2, "buffer_size": 30, "frames_per_batch": 4}


def picture(place):
    """Never black, so that it differs from the frames before an episode."""
    shade = (128 + 12 * place).round().to(torch.uint8)
    return shade[..., None].expand(*place.shape[:-1], 16, 16)


class FilmedReach(Reach):
    observation_space = Dict(camera=Box(0, 255, (16, 16), np.uint8), **SPACE)

    def observe(self, state):
        return super().observe(state) | {"camera": picture(state["place"])}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    steps = td3.make_env(FilmedReach, seed=0).rollout(40, break_when_any_done=False)[0]
    arrays = {"actions": steps["action"], "rewards": steps["next", "reward"]}
    arrays |= {"terminals": steps["next", "terminated"], "timeouts": steps["next", "truncated"]}
    for key in FilmedReach.observation_space:
        arrays[f"observations/{key}"] = steps[key]
        arrays[f"next_observations/{key}"] = steps["next", key]
    np.savez(path := tmp_path_factory.mktemp("log") / "log.npz", **arrays)
    return str(path)


def assert_rows_are_true(rows):
    for side in rows, rows["next"]:
        assert torch.equal(side["camera_frames"][:, -1], picture(side["achieved_goal"]))
        if "history" in side:
            _, achieved, desired, filled = side["history"].unsqueeze(-1).unbind(-2)
            assert torch.equal(desired, side["desired_goal"][:, None] * filled)
            assert torch.equal(side["camera_frames"], picture(achieved) * filled[..., None].byte())
    # Every step before the window's last has missed its goal, and so earned -1.
    is_near = (rows["next", "achieved_goal"] - rows["desired_goal"]).abs() < 0.2
    misses = rows["steps_to_next_obs"] - is_near.long()
    assert torch.equal(rows["next", "terminated"], is_near)
    assert torch.equal(rows["next", "reward"], -2 * (1 - 0.5**misses))


@pytest.mark.parametrize(
    "settings",
    [
        ONLINE | WINDOW | {"recipe": "td7", "target_every": 3, "normalize": True},
        ONLINE | {"recipe": "td3-modern", "replay": "prioritized"},
        {"recipe": "td7", "offline": True, "target_every": 3, "held_out": 0.2},
        WINDOW | {"recipe": "td3-bc", "replay": "lap"},
    ],
    ids=["td7", "td3-modern", "td7 offline", "td3-bc"],
)
def test_a_run_stores_true_rows_resumes_exports_and_is_inherited(settings, log, tmp_path):
    settings = SETTINGS | settings | {"dataset": log}
    steps = 80
    if "num_envs" not in settings:
        online_only = ("buffer_size", "warmup_steps", "updates_per_step", "frames_per_batch")
        settings = {name: value for name, value in settings.items() if name not in online_only}
        settings, steps = settings | {"frames_per_batch": 4, "log_every": 4}, 8
    run = td3.train(FilmedReach, out=tmp_path / "whole", steps=steps, **settings)
    assert run.learner.critic_updates >= 6
    assert_rows_are_true(run.replay_buffer[:])

    td3.train(FilmedReach, out=tmp_path / "parts", steps=steps // 2, **settings)
    td3.resume(tmp_path / "parts", steps=steps)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")

    export(run.path, tmp_path / "policy.pt2")
    env = td3.make_env(FilmedReach, num_envs=3)
    history = settings.get("history", 0)
    seen, shape = env.reset(), td3.Architecture.from_env(env, frame_stack=3, history=history)
    inputs = [*(seen[key] for key in shape.observation_keys), *(e.zeros(3) for e in shape.kept)]
    action, *_ = torch.export.load(tmp_path / "policy.pt2").module()(*inputs)
    torch.testing.assert_close(action, td3.load_policy(run.path)(seen)["action"])

    heir = td3.train(
        FilmedReach, out=tmp_path / "heir", init_from=run.path, steps=steps, **settings
    )
    assert heir.learner.critic_updates >= 6
