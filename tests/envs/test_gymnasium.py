"""Gymnasium's envs and vector envs, at the ends of episodes above all."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformAction, TransformObservation, vector
from torchrl.collectors import Collector

from modularl_td3.collectors.device import DeviceCollector
from modularl_td3.envs.make import make_env
from modularl_td3.errors import InputError
from tests.envs.toys import Counter

COUNTERS = [partial(Counter, 2), partial(Counter, 3, truncates=True)]
VECTOR_ENVS = {
    "sync": lambda mode: SyncVectorEnv(COUNTERS, autoreset_mode=mode),
    "no copy": lambda mode: vector.ClipReward(SyncVectorEnv(COUNTERS, False, "same", mode), 0, 1),
    "statistics": lambda mode: vector.RecordEpisodeStatistics(VECTOR_ENVS["sync"](mode)),
    "listed info": lambda mode: vector.DictInfoToList(VECTOR_ENVS["sync"](mode)),
    "async": lambda mode: AsyncVectorEnv(
        [lambda make=make: TransformObservation(make(), np.copy, None) for make in COUNTERS],
        context="fork",
        autoreset_mode=mode,
    ),
}

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def idle(tensordict):
    return tensordict.set("action", torch.zeros(*tensordict.shape, 1))


def collect(env, steps, make=None):
    make = make or partial(DeviceCollector, compile=False)
    collector = make(env, idle, frames_per_batch=steps * env.num_envs)
    batch = collector.next()
    collector.shutdown()
    return batch


def assert_counts(batch, scale=1):
    counts = torch.tensor([[0, 1, 0, 1, 0, 1, 0], [0, 1, 2, 0, 1, 2, 0]])[..., None]
    assert torch.equal(batch["observation"], scale * counts)
    assert torch.equal(batch["next", "observation"], scale * (counts + 1))
    assert torch.equal(batch["is_init"], counts == 0)
    assert batch["next", "terminated"][..., 0].nonzero().tolist() == [[0, 1], [0, 3], [0, 5]]
    assert batch["next", "truncated"][..., 0].nonzero().tolist() == [[1, 2], [1, 5]]
    assert batch["next", "reward"].eq(1).all()
    assert not batch["action"].any()


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", VECTOR_ENVS)
def test_no_row_spans_two_episodes(kind, mode):
    assert_counts(collect(make_env(lambda: VECTOR_ENVS[kind](mode)), steps=7))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["sync", "statistics"])
def test_torchrls_collector_sees_the_same_rows(kind, mode):
    env = make_env(lambda: VECTOR_ENVS[kind](mode))
    assert_counts(collect(env, steps=7, make=partial(Collector, trust_policy=True)))


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_a_vector_wrapper_transforms_the_final_observations_too(mode):
    def doubled():
        return vector.VectorizeTransformObservation(
            VECTOR_ENVS["sync"](mode),
            TransformObservation,
            func=lambda observation: 2 * observation,
            observation_space=Counter.observation_space,
        )

    assert_counts(collect(make_env(doubled), steps=7), scale=2)


def test_a_normaliser_counts_no_observation_twice():
    normalised = vector.NormalizeObservation(VECTOR_ENVS["sync"](AutoresetMode.NEXT_STEP))
    batch = collect(make_env(lambda: normalised), steps=7)
    # 14 steps, and the two resets of both rows at once
    assert normalised.obs_rms.count == pytest.approx(14 + 4, abs=0.01)
    ongoing = ~batch["next", "done"][:, :-1]
    following = batch["observation"][:, 1:]
    assert torch.equal(following[ongoing], batch["next", "observation"][:, :-1][ongoing])


def test_a_vector_env_is_seeded_as_gymnasium_seeds_it():
    def build():
        return vector.ClipAction(gym.make_vec("Pendulum-v1", 3))

    expected, _ = build().reset(seed=7)
    for env in (make_env(build), make_env("Pendulum-v1", num_envs=3, backend="gymnasium")):
        env.set_seed(7)
        np.testing.assert_array_equal(env.reset()["observation"], expected)
        assert (env.reset()["observation"].numpy() != expected).all()


def test_gymnasiums_native_vector_env_is_replaced_with_a_warning():
    with pytest.warns(UserWarning, match="SyncVectorEnv stands in"):
        env = make_env(lambda: gym.make_vec("CartPole-v1", 3), seed=0)
    batch = env.rollout(40, break_when_any_done=False)
    assert batch["next", "done"].any()
    assert batch["next", "reward"].eq(1).all()


def test_a_vector_env_that_ignores_reset_masks_is_refused():
    class ResetsAll(gym.vector.VectorEnv):
        def __init__(self):
            inner = VECTOR_ENVS["sync"](AutoresetMode.NEXT_STEP)
            self.__dict__.update(vars(inner), step=inner.step, reset=lambda **_: inner.reset())

    with pytest.raises(InputError, match="changed every row when asked to reset only some"):
        collect(make_env(ResetsAll), steps=7)


def observing(space, function):
    return lambda: TransformObservation(Counter(), function, space)


def test_nested_observations_keep_their_structure():
    space = spaces.Dict(
        pair=spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(0, 9, (), np.float64)]),
        pixels=spaces.Box(0, 255, (2, 2), np.uint8),
    )

    def observe(count):
        return {"pair": (int(count[0]) + 1, float(count[0])), "pixels": np.full((2, 2), count[0])}

    after = collect(make_env(observing(space, observe)), steps=2)["next"][0]
    assert after["pair", "0"].tolist() == [[0, 1, 0], [0, 0, 1]]
    assert after["pair", "1"].tolist() == [[1], [2]]
    assert (after["pair", "1"].dtype, after["pixels"].dtype) == (torch.float32, torch.uint8)
    assert after["pixels"].sum((1, 2)).tolist() == [4, 8]


@pytest.mark.parametrize(
    ("space", "action", "expected"),
    [
        (spaces.Discrete(3, start=-1), [0], -1),
        (spaces.Box(-0.1, 0.1, (1,), np.float64), [[0.1]], [0.1]),
        (spaces.Box(-1, 1, ()), [[0.5]], 0.5),
    ],
)
def test_actions_arrive_inside_their_space(space, action, expected):
    received = []

    def receive(action):
        received.append(action)
        return np.zeros(1)

    env = make_env(lambda: TransformAction(Counter(), receive, space))
    env.reset()
    env.advance(torch.tensor(action))
    assert received[0].tolist() == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (observing(spaces.Box(0, 9, (3,)), np.copy), r"shape \(1,\), but its observation_space"),
        (observing(spaces.Text(4), str), "no fixed tensor form"),
        (observing(spaces.Dict(reward=spaces.Discrete(2)), dict), "a key that TorchRL uses"),
        (lambda: TransformAction(Counter(), str, spaces.MultiBinary(2)), "only a Box of floats"),
    ],
)
def test_unusable_spaces_are_named(source, message):
    with pytest.raises(InputError, match=message):
        make_env(source).reset()
