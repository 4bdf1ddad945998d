import subprocess
import sys

import pytest
import torch
from tensordict.nn import TensorDictModule

from modularl_td3.errors import InputError, RunError
from modularl_td3.policies.export import export
from modularl_td3.policies.loading import KINDS, load_policy, save_policy
from tests.modules.architectures import (
    MIXED,
    continuous,
    discrete,
    random_inputs,
    random_observations,
)
from tests.policies import actors

CASES = [
    (
        KINDS["actor"],
        continuous(history=3, history_layers=2, normalize=True),
        ["observation", "history"],
    ),
    (
        KINDS["q_network"],
        discrete(observations=MIXED, normalize=True, dense=True),
        ["camera.pixels", "switch", "position"],
    ),
    (actors.sequential, continuous(observations=MIXED, actor_keys=["camera"]), ["camera.pixels"]),
    (
        actors.probabilistic,
        continuous(observations=MIXED, actor_keys=["position"], history=2),
        ["position", "history"],
    ),
]

# Plays each episode through both files, feeding back the window if there is one.
CONSUMER = """
import sys
sys.modules.update(modularl_td3=None, torchrl=None, tensordict=None)
import onnxruntime, torch

for stem, names, window_shape, episodes in torch.load(sys.argv[1]):
    module = torch.export.load(stem + ".pt2").module()
    session = onnxruntime.InferenceSession(open(stem + ".onnx", "rb").read())

    def run_onnx(*inputs):
        feed = {name: value.numpy() for name, value in zip(names, inputs, strict=True)}
        if not window_shape:
            return torch.tensor(session.run(["action"], feed)[0])
        return [torch.tensor(value) for value in session.run(["action", "next_history"], feed)]

    for run in (module, run_onnx):
        for episode in episodes:
            window = torch.zeros(len(episode[0][1]), *window_shape)
            for observations, expected in episode:
                if window_shape:
                    action, window = run(*observations, window)
                else:
                    action = run(*observations)
                torch.testing.assert_close(action, expected, rtol=0, atol=1e-4)
                print("agreed")
"""


def saved_policy(path, actor, architecture):
    network = actor(architecture)
    network(random_inputs(architecture, 20))  # gives the normaliser statistics
    save_policy(path, actor, architecture, network)
    return path


def play(policy, architecture, batch):
    for step in range(5):
        inputs = random_observations(architecture, batch)
        inputs["is_init"] = torch.full((batch, 1), step == 0)
        yield [inputs[key] for key in architecture.observation_keys], policy(inputs)["action"]


def test_both_formats_act_alike_without_this_package(tmp_path, capfd, caplog, recwarn):
    cases = []
    for index, (actor, architecture, names) in enumerate(CASES):
        stem = str(tmp_path / str(index))
        path = saved_policy(f"{stem}.td3", actor, architecture)
        own = None if actor in KINDS.values() else actor
        export(path, f"{stem}.pt2", actor=own)
        export(path, f"{stem}.onnx", actor=own)
        episodes = [
            list(play(load_policy(path, actor=own), architecture, batch)) for batch in (1, 7)
        ]
        window_shape = architecture.window_shape if architecture.history else ()
        cases.append((stem, names, window_shape, episodes))
    logged = [record for record in caplog.records if record.levelname != "DEBUG"]
    assert (*capfd.readouterr(), logged, list(recwarn)) == ("", "", [], [])
    torch.save(cases, tmp_path / "cases.pt")
    command = [sys.executable, "-c", CONSUMER, tmp_path / "cases.pt"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.stdout.count("agreed") == 80, result.stderr


def test_an_export_that_cannot_be_made_says_why_and_leaves_no_file(tmp_path, monkeypatch):
    path = saved_policy(tmp_path / "policy.td3", KINDS["actor"], continuous())
    with pytest.raises(InputError, match=r"\.pt2 or \.onnx"):
        export(tmp_path, tmp_path / "policy.pt")
    with pytest.raises(RunError, match="cannot be written"):
        export(tmp_path, tmp_path / "absent" / "policy.pt2")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match="'export' extra"):
        export(tmp_path, tmp_path / "policy.onnx")
    assert list(tmp_path.iterdir()) == [path]


def starting(architecture):
    return TensorDictModule(torch.mul, ["observation", "is_init"], ["action"])


def branching(architecture):
    return TensorDictModule(lambda x: x if x.sum() > 0 else -x, ["observation"], ["action"])


@pytest.mark.parametrize(
    ("actor", "message"),
    [(starting, "reads is_init"), (branching, "cannot trace the actor")],
)
def test_an_actor_that_cannot_stand_alone_is_named(tmp_path, actor, message):
    save_policy(tmp_path / "policy.td3", actor, continuous(), actor(continuous()))
    with pytest.raises(InputError, match=message):
        export(tmp_path, tmp_path / "policy.pt2", actor=actor)
    assert not (tmp_path / "policy.pt2").exists()
