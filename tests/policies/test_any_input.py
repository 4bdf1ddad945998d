"""An export answers as its policy does, whatever the entries are called or hold."""

from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

import modularl_td3 as td3
from modularl_td3.leaves import RESERVED
from modularl_td3.modules.entries import Entry
from modularl_td3.policies.export import export
from modularl_td3.policies.loading import save_policy
from tests.recipes.runs import TINY_REPLAY, WINDOW, Walk

runtime = pytest.importorskip("onnxruntime")
SPACES = {"action_shape": (2,), "action_low": (-2, 1), "action_high": (2, 3), "hidden_sizes": (4,)}
PLAIN = td3.Architecture(observations=(Entry("observation", (2,)),), **SPACES)


def saved(folder, architecture, actor=td3.make_actor):
    save_policy(folder / "policy.td3", actor, architecture, actor(architecture))
    return folder / "policy.td3"


def exported(file):
    if file.suffix == ".pt2":
        return torch.export.load(file).module()
    session = runtime.InferenceSession(file)

    def run(*inputs):
        feeds = {
            x.name: value.numpy() for x, value in zip(session.get_inputs(), inputs, strict=True)
        }
        outputs = list(map(torch.from_numpy, session.run(None, feeds)))
        return outputs if len(outputs) > 1 else outputs[0]

    return run


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_any_names_survive(suffix, tmp_path):
    keys = ["linear", "relu", "next_history", "a.b", ("a", "b"), "θ [°]", "resting", "inputs_0"]
    entries = tuple(Entry(key, (1,)) for key in keys)
    path = saved(tmp_path, td3.Architecture(observations=entries, **SPACES, **WINDOW))
    export(path, file := tmp_path / f"policy.{suffix}")
    inputs = torch.randn(len(keys), 2, 1).unbind()
    action, _ = exported(file)(*inputs, torch.zeros(2, 3, len(keys) + 1))
    policy = td3.load_policy(path)
    step = TensorDict(dict(zip(keys, inputs, strict=True)), [2]).set(
        "is_init", torch.ones(2, 1) > 0
    )
    torch.testing.assert_close(action, policy(step)["action"])


OURS = [
    *("index", "td_error", "priority_weight", "steps_to_next_obs", "state_action_value", "mask"),
    *("_x", "_reset", "_", "info", "step_count", "counts_as_success", "batch_size", "a.b", "a/b"),
]


@pytest.mark.parametrize("name", OURS)
def test_an_entry_with_one_of_our_names_is_learned_from_as_any_other_or_refused(name, tmp_path):
    def weights(name):
        def env():
            space = Dict({name: Box(0, 99, (1,))})
            return gym.wrappers.TransformObservation(Walk(length=9), lambda x: {name: x}, space)

        settings = TINY_REPLAY | {"steps": 40, "n_steps": 2, "replay": "prioritized"}
        run = td3.train(env, **settings, out=tmp_path / str(len(list(tmp_path.iterdir()))))
        return list(td3.load_policy(run.path).parameters())

    with pytest.raises(td3.InputError, match="Rename it") if name in RESERVED else nullcontext():
        torch.testing.assert_close(weights(name), weights("plain"), atol=0, rtol=0)


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_a_row_that_is_not_finite_gets_the_resting_action_and_keeps_its_window(suffix, tmp_path):
    path = saved(tmp_path, td3.Architecture(observations=PLAIN.observations, **SPACES, **WINDOW))
    export(path, file := tmp_path / f"policy.{suffix}")
    observation = torch.tensor([[np.nan, 0], [0, np.inf], [-np.inf, 1], [3e38, -3e38], [1, 1]])
    action, after = exported(file)(observation, window := torch.ones(5, 3, 3))
    assert action[:4].tolist() == [[0, 1]] * 4 != [action[4].tolist()] * 4
    assert torch.equal(after, window)


def unbounded(architecture, activation=nn.Identity):
    return TensorDictModule(
        nn.Sequential(nn.Linear(2, 2), activation()), ["observation"], ["action"]
    )


def test_a_users_actor_stays_within_the_bounds(tmp_path):
    path, observation = saved(tmp_path, PLAIN, unbounded), 1000 * torch.randn(99, 2)
    export(path, tmp_path / "policy.pt2", actor=unbounded)
    for policy in exported(tmp_path / "policy.pt2"), td3.load_policy(path, actor=unbounded):
        assert [bound.tolist() for bound in policy(observation).aminmax(dim=0)] == [[-2, 1], [2, 3]]


def test_a_function_that_has_changed_since_training_is_named(tmp_path):
    path = saved(tmp_path, PLAIN, unbounded)
    with pytest.raises(td3.InputError, match="acts otherwise"):
        td3.load_policy(path, actor=lambda architecture: unbounded(architecture, nn.Sigmoid))


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_a_file_that_answers_otherwise_is_not_written(suffix, tmp_path):
    class TracedAsAnother(nn.Identity):
        def forward(self, action):
            return action + 2 * torch.compiler.is_exporting()

    def actor(architecture):
        return unbounded(architecture, TracedAsAnother)

    with pytest.raises(td3.InputError, match="does not give its own outputs"):
        export(saved(tmp_path, PLAIN, actor), tmp_path / f"policy.{suffix}", actor=actor)
    assert [file.name for file in tmp_path.iterdir()] == ["policy.td3"]
