"""What an env returns, against what it declares."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tensordict.nn import TensorDictModule
from torchrl.data import Unbounded

from modularl_td3 import DeviceCollector, InputError, make_env, train
from modularl_td3.envs.casts import checked_leaf
from modularl_td3.leaves import leaves
from modularl_td3.storage.metrics_file import read_metrics
from tests.envs.simulators import Masked
from tests.envs.toys import BATCHINGS, Counter, Plain, Slider, rows_of

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

BYTES = spaces.Box(0, 255, (2,), np.uint8)


class Returning(gym.Env):
    """Its steps return what it is given."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, space=BYTES, observation=(1, 2), reward=1.0, terminated=False):
        self.observation_space, self.returned = space, (observation, reward, terminated, False, {})

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.returned


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (BYTES, np.float32([0.75, -1.5]), "the value 0.75, which the uint8"),
        (BYTES, [3, 256], "the value 256, which the uint8"),
        (spaces.MultiBinary(2), [1, np.nan], "the value nan"),
        (spaces.Discrete(3, start=1), 0, r"is 0, which is outside its space, Discrete\(3"),
        (spaces.Discrete(3), 1.5, "the value 1.5"),
        (spaces.Dict(camera=BYTES), {"picture": [1, 2]}, "lacks 'camera'"),
        (BYTES, None, "is None"),
        (BYTES, ["1", "2"], "Return real numbers"),
        (BYTES, [1, [2, 3]], "is no array"),
    ],
)
def test_an_observation_that_contradicts_its_space(space, observation, message, batching):
    with pytest.raises(InputError, match=message):
        rows_of(lambda: BATCHINGS[batching](partial(Returning, space, observation)))


@given(
    value=arrays.arrays(st.sampled_from(["?", "u1", "i1", "i8", "f4", "f8"]), 2),
    dtype=st.sampled_from([np.bool_, np.uint8, np.int8, np.int32, np.int64]),
)
def test_a_whole_number_type_takes_exactly_the_values_that_it_holds(value, dtype):
    (leaf,) = leaves(spaces.Box(0, 1, (2,), dtype))
    low, high = (0, 1) if dtype is np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if all(low <= number <= high and number % 1 == 0 for number in value.tolist()):
        assert checked_leaf(leaf, value).astype(dtype).tolist() == value.tolist()
    else:
        with pytest.raises(InputError, match="cannot hold"):
            checked_leaf(leaf, value)


@pytest.mark.parametrize("batching", BATCHINGS)
def test_pictures_stay_bytes(batching):
    picture = np.arange(16 * 16 * 3).reshape(16, 16, 3).astype(np.uint8)
    space = spaces.Dict(camera=spaces.Box(0, 255, picture.shape, np.uint8), speed=BYTES)
    make = partial(Returning, space, {"camera": picture, "speed": np.uint8([1, 2])})
    seen = rows_of(lambda: BATCHINGS[batching](make))["next", "camera"]
    assert seen.dtype == torch.uint8
    assert (seen == torch.tensor(picture)).all()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"reward": None}, "reward is None"),
        ({"reward": np.ones(2)}, "Return one real number"),
        ({"reward": "1"}, "reward is '1'"),
        ({"reward": True, "terminated": 0.25}, "terminated is 0.25. Return True or False"),
        ({"terminated": "False"}, "terminated is 'False'"),
        ({"terminated": [True, False]}, "Return True or False"),
    ],
)
def test_a_reward_or_flag_that_is_none(fault, message):
    with pytest.raises(InputError, match=message):
        rows_of(partial(Returning, **fault))


@pytest.mark.parametrize("reward", [np.float64([0.5]), torch.tensor(0.5), [0.5], np.float16(0.5)])
@pytest.mark.parametrize(("flag", "meant"), [(None, False), (1.0, True), (np.int8([2]), True)])
def test_other_spellings_of_a_reward_and_a_flag(reward, flag, meant):
    after = rows_of(partial(Returning, reward=reward, terminated=flag), steps=1)["next"]
    assert (after["reward"].item(), after["terminated"].item()) == (0.5, meant)


def test_envs_with_other_action_bounds_cannot_share_a_batch():
    bounds = (spaces.Box(0, high, (1,)) for high in (1, 2))
    with pytest.raises(InputError, match="Give them all the same space"):
        make_env(lambda: wrappers.TransformAction(Counter(), abs, next(bounds)), num_envs=2)


def test_a_fraction_is_no_discrete_action():
    env = make_env("CartPole-v1", backend="gymnasium")
    env.reset()
    with pytest.raises(InputError, match="takes whole numbers"):
        env.advance(torch.tensor([0.9]))


def test_too_many_single_envs_are_refused_before_they_are_built():
    built = []
    with pytest.raises(InputError, match="at most 16,384 separate"):
        make_env(lambda: built.append(1) or Counter(), num_envs=10**6)
    assert len(built) == 1


class Whole(Slider):
    """Goes 0, 1, 2, 2.5, 3, ..., so that its first steps fit a type of whole numbers."""

    max_episode_steps = None

    def __init__(self, num_envs, device, space=None, state=torch.float32, ends=False):
        self.observation_space = space or self.observation_space
        super().__init__(num_envs, device)
        self.dtype, self.ends = state, ends

    def initial_state(self, random):
        return {"position": (0 * random.uniform(0, 1)).to(self.dtype)}

    def transition(self, state, action):
        position = state["position"] + torch.where(state["position"] < 2, 1, 0.5)
        return {"position": position}, position, position % 1 if self.ends else False


@pytest.mark.parametrize("compile", [False, pytest.param(True, id="captured")])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"space": spaces.Box(0, 9, (1,), np.uint8)}, "'observation' is declared as torch.uint8"),
        ({"space": spaces.Discrete(9)}, r"is outside Discrete\(9\)"),
        ({"state": torch.int64}, "state 'position' is declared as torch.int64"),
        ({"ends": True}, "terminated is not 0 or 1"),
    ],
)
@pytest.mark.filterwarnings("error:.*eagerly")
def test_a_tensor_env_is_held_to_its_types(fault, message, compile, no_compiler):
    policy = TensorDictModule(lambda x: 0 * x.float(), ["is_init"], ["action"])
    env = make_env(Whole, env_kwargs=fault)
    collector = DeviceCollector(env, policy, frames_per_batch=2, compile=compile)
    assert collector.next()["next", "reward"].flatten().tolist() == [1, 2]
    with pytest.raises(InputError, match=message):
        collector.next()


def test_a_simulators_flag_must_be_one():
    class Vague(Masked):
        def move(self, action):
            reward, _, truncated = super().move(action)
            return reward, reward / 2, truncated

    with pytest.raises(InputError, match="simulator's terminated is not 0 or 1"):
        make_env(Vague, action_limit=1).rollout(2)


@pytest.mark.parametrize("batch_size", [(), (2,)])
def test_a_torchrl_env_is_held_to_its_specs(batch_size):
    seen = rows_of(partial(Plain, torch.uint8, 7.0, batch_size))["next", "observation"]
    assert (seen.dtype, seen.unique().tolist()) == (torch.uint8, [7])
    with pytest.raises(InputError, match=r"'observation' is declared as torch\.uint8"):
        rows_of(partial(Plain, torch.uint8, 0.75, batch_size))


@pytest.mark.parametrize("settings", [{}, {"n_steps": 2}, {"history": 2}])
def test_the_default_done_spec_trains(settings, tmp_path):
    assert set(Plain().done_keys) == {"done", "terminated"}
    settings = settings | {"warmup_steps": 6, "buffer_size": 100}
    small = {"steps": 24, "frames_per_batch": 12, "hidden_sizes": [8], "batch_size": 4}
    run = train(Plain, out=tmp_path, compile=False, eval_episodes=1, **small, **settings)
    metrics = read_metrics(run.path / "metrics.csv")
    assert metrics["updates"][-1] > 0
    assert (metrics["episode_return"][-1], metrics["eval_return"][-1]) == (3, 3)


def test_several_rewards_a_step_are_named(tmp_path):
    class TwoRewards(Plain):
        def __init__(self):
            super().__init__()
            self.reward_spec = Unbounded((2,))

        def _step(self, tensordict):
            return super()._step(tensordict).set("reward", torch.ones(2))

    with pytest.raises(InputError, match="one 'reward' for each step"):
        train(TwoRewards, out=tmp_path, compile=False, steps=2, warmup_steps=1, buffer_size=9)
