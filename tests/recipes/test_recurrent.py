"""Recurrent policies through `train`."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import GymEnv
from torchrl.modules import LSTMModule

import modularl_td3 as td3
from modularl_td3.policies.export import export
from tests.compatibility.stored_envs import Stripe
from tests.recipes.runs import TINY_REPLAY, assert_same_run

TASK = "PendulumNoVel-v1"
TINY = TINY_REPLAY | {"sequence_length": 4, "env_kwargs": {"max_episode_steps": 7}}


def own_actor(architecture):
    size = architecture.observation_size
    head = nn.Sequential(
        nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, 1), td3.ActionOutput(architecture)
    )
    return TensorDictSequential(
        LSTMModule(size, 48, in_key="observation", out_key="remembered"),
        TensorDictModule(head, ["remembered"], ["action"]),
    )


KINDS = {"gru": {"recurrent": "gru"}, "lstm": {"recurrent": "lstm"}, "own": {"actor": own_actor}}


class Cue(td3.TensorEnv):
    """The first observation shows a sign, which the action six steps later must match."""

    observation_space, action_space = Box(-1, 1, (2,)), Box(-1, 1, (1,))

    def initial_state(self, random):
        cue = random.uniform(-1, 1).sign()
        return {"cue": cue, "time": torch.zeros_like(cue)}

    def transition(self, state, action):
        is_last = state["time"] == 6
        return state | {"time": state["time"] + 1}, is_last * state["cue"] * action, is_last

    def observe(self, state):
        return torch.cat([state["cue"] * (state["time"] == 0), state["time"] / 7], dim=-1)


def privileged():
    def split(x):
        return {"angle": x[:2], "speed": x[2:]}

    space = Dict(angle=Box(-1, 1, (2,)), speed=Box(-8, 8, (1,)))
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1", 7), split, space)


@pytest.mark.parametrize(
    "settings",
    [
        *KINDS.values(),
        KINDS["gru"] | {"recipe": "td3-modern", "backend": "gymnasium", "replay": "lap"},
    ],
)
def test_it_resumes_to_the_same_bits(settings, tmp_path):
    settings = TINY | settings | {"num_envs": 2, "eval_every": 40, "eval_episodes": 2}
    half, whole = (td3.train(TASK, **settings, steps=n, out=tmp_path / str(n)) for n in (40, 120))
    assert_same_run(td3.resume(half.path, steps=120).path, whole.path)


@pytest.mark.compiles
@pytest.mark.filterwarnings("error:.*(eagerly|uncompiled)")
@pytest.mark.parametrize("kind", KINDS)
def test_it_compiles(kind, tmp_path):
    settings = TINY | KINDS[kind] | {"steps": 60}
    runs = [
        td3.train(TASK, **settings | {"compile": c}, out=tmp_path / str(c)) for c in (False, True)
    ]
    torch.testing.assert_close(*(run.learner.state_dict() for run in runs), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_evaluation_predict_and_the_export_carry_the_same_state(kind, suffix, tmp_path):
    run = td3.train(TASK, **TINY | KINDS[kind], steps=40, out=tmp_path / "run")
    export(run.path, file := tmp_path / f"policy.{suffix}", actor=KINDS[kind].get("actor"))
    if suffix == "pt2":
        module = torch.export.load(file).module()

        def exported(*inputs):
            return [one.numpy() for one in module(*map(torch.from_numpy, inputs))]
    else:
        session = pytest.importorskip("onnxruntime").InferenceSession(file)

        def exported(*inputs):
            names = [one.name for one in session.get_inputs()]
            return session.run(None, dict(zip(names, inputs, strict=True)))

    size = 48 if kind == "own" else 64
    state = [np.zeros((1, 1, size), np.float32)] * (1 if kind == "gru" else 2)
    env, policy, total = gym.make(TASK, 7), run.policy, 0
    observation, _ = env.reset(seed=5)
    for _ in range(7):
        action, *state = exported(observation[None], *state)
        np.testing.assert_allclose(action[0], policy.predict(observation), atol=1e-5)
        observation, reward, *_ = env.step(action[0])
        total += reward
    assert run.evaluate(1, seed=5).item() == pytest.approx(total, rel=1e-4)
    assert state[0].any()


@pytest.mark.parametrize(
    ("env", "settings", "keys"),
    [
        (privileged, {"actor_keys": "angle"}, ["memory_state", "critic_memory_state"]),
        (lambda: GymEnv("Pendulum-v1", max_episode_steps=7), {}, ["memory_state"]),
        (Stripe, {"encoder_channels": 2}, ["memory_state"]),
        pytest.param(privileged, {"workers": 1}, ["memory_state"], marks=pytest.mark.processes),
    ],
)
def test_replay_holds_the_states_that_the_networks_had(env, settings, keys, tmp_path):
    settings = TINY | {"env_kwargs": None, "recurrent": "gru"} | settings
    rows = td3.train(env, **settings, steps=40, out=tmp_path).replay_buffer[:]
    assert rows.shape == (19, 4)
    for key in keys:
        carried = rows["next", key][:, :-1] * ~rows["is_init"][:, 1:, None]
        assert torch.equal(rows[key][:, 1:], carried)
        assert carried.any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sequence_length": 3}, "multiple of sequence_length"),
        ({"recurrent": None}, "sequence_length has no effect unless recurrent is given"),
        ({"success_updates_per_step": 1}, "without the states .* history instead"),
        ({"history": 2}, "history has no effect unless recurrent is left out"),
        ({"recipe": "td7"}, "have no recurrent"),
        ({"recipe": "dqn", "env": "CartPole-v1"}, "unless recipe is for continuous actions"),
    ],
)
def test_what_cannot_be_recurrent_is_named(settings, message, tmp_path):
    with pytest.raises(td3.InputError, match=message):
        td3.train(**TINY | {"env": TASK, "recurrent": "gru"} | settings, out=tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*(eagerly|uncompiled)")
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("env", "least"), [(TASK, -250), (Cue, 0.9)], ids=["pendulum", "cue"])
def test_it_solves_a_task_that_needs_a_memory(env, least, kind, seed, tmp_path):
    small = {"hidden_sizes": (64, 64), "lr": 1e-3, "warmup_steps": 1000, "gamma": 0.98}
    small["preset"] = False  # which would give the networks a history
    steps = 30_000 if env == TASK else 6000
    run = td3.train(env, **KINDS[kind], **small, steps=steps, seed=seed, out=tmp_path, quiet=True)
    print(f"{kind}, seed {seed}: {(score := run.evaluate(20).mean().item()):.2f}")
    assert score > least
