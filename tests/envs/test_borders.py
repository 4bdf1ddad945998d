"""What an env returns, against what it declares."""

import warnings
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import WrapperSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase, GymWrapper, ParallelEnv, TransformedEnv, VecNormV2

from modularl_td3 import DeviceCollector, InputError, make_env, train
from modularl_td3.envs.arguments import RegisteredTask
from modularl_td3.envs.casts import checked_leaf
from modularl_td3.envs.gym.pitfalls import warn_of_statistics
from modularl_td3.envs.gym.single import GymnasiumEnvs
from modularl_td3.envs.originals import ORIGINALS, differences
from modularl_td3.leaves import leaves
from modularl_td3.storage.metrics_file import read_metrics
from tests.envs.simulators import Masked
from tests.envs.test_final_observations import SelfResetting
from tests.envs.toys import Counter, Slider

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

BYTES = spaces.Box(0, 255, (2,), np.uint8)
forked = partial(AsyncVectorEnv, context="fork")


def rows_of(source, steps=4, **options):
    env = make_env(source, **options)
    try:
        policy = lambda row: row.set("action", env.action_spec.zero())  # noqa: E731
        return DeviceCollector(
            env, policy, frames_per_batch=steps * env.numel(), compile=False
        ).next()
    finally:
        env.close(raise_if_closed=False)


class Returning(gym.Env):
    """Its steps return what it is given."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, space=BYTES, observation=(1, 2), reward=1.0, terminated=False):
        self.observation_space, self.returned = space, (observation, reward, terminated, False, {})

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.returned


BATCHINGS = {
    "single": lambda make: make(),
    "wrapped": lambda make: VectorWrapper(SyncVectorEnv([make] * 2)),
    "async": lambda make: forked([make] * 2),
}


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


class Plain(EnvBase):
    """Episodes of 3 steps with a reward of 1, and TorchRL's default done spec."""

    def __init__(self, dtype=torch.float32, value=1.0, batch_size=()):
        super().__init__(batch_size=batch_size)
        shape = (*batch_size, 1)
        self.observation_spec = Composite(
            observation=Unbounded(shape, dtype=dtype), shape=batch_size
        )
        self.action_spec, self.reward_spec = Bounded(-1, 1, shape), Unbounded(shape)
        self.value = torch.full(shape, value)

    def _reset(self, tensordict):
        self.count = 0
        return TensorDict(observation=0 * self.value, batch_size=self.batch_size)

    def _step(self, tensordict):
        self.count += 1
        done, reward = torch.full(self.value.shape, self.count == 3), torch.ones_like(self.value)
        return TensorDict(
            observation=self.value.clone(), reward=reward, done=done, batch_size=self.batch_size
        )

    def _set_seed(self, seed):
        pass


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


def normalised(**options):
    return TransformedEnv(Plain(), VecNormV2(["observation"], **options))


def frozen():
    env = wrappers.NormalizeObservation(Counter())
    env.update_running_mean = False
    return env


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (normalised, "VecNormV2"),
        (lambda: TransformedEnv(Plain(batch_size=[2]), VecNormV2(["reward"])), "VecNormV2"),
        (lambda: ParallelEnv(1, normalised, mp_start_method="fork"), "VecNormV2"),
        (lambda: GymWrapper(wrappers.NormalizeReward(Counter())), "NormalizeReward"),
        *(
            (partial(batched, lambda: wrappers.NormalizeReward(Counter())), "NormalizeReward")
            for batched in BATCHINGS.values()
        ),
        *((source, None) for source in (frozen, Plain, Slider, Counter)),
    ],
)
def test_statistics_that_evaluation_would_lack_are_warned_of(source, name):
    env = make_env(source)
    with warnings.catch_warnings(record=True, action="always") as caught:
        warn_of_statistics(env)
    env.close(raise_if_closed=False)
    found = [str(one.message).split()[3] for one in caught if "statistics" in str(one.message)]
    assert found == ([name] if name else [])


def test_a_run_gives_that_warning(tmp_path):
    with pytest.warns(UserWarning, match="statistics of VecNormV2 are not saved"):
        train(normalised, out=tmp_path, compile=False, steps=3, warmup_steps=2, eval_every=0)


def test_an_async_env_that_would_invent_a_step_is_refused():
    three = [partial(Counter, 3)] * 2
    with pytest.raises(InputError, match=r"false step.*AutoresetMode\.DISABLED"):
        make_env(lambda: forked(three, shared_memory=False))
    rows = rows_of(lambda: forked(three, False, autoreset_mode=AutoresetMode.DISABLED), steps=7)
    assert rows["next", "reward"].eq(1).all()
    assert rows["next", "observation"][0].flatten().tolist() == [1, 2, 3, 1, 2, 3, 1]


@pytest.mark.parametrize("shared", [False, True])
def test_an_array_that_the_workers_reset_overwrites_is_named(shared):
    same_step = partial(forked, shared_memory=shared, autoreset_mode=AutoresetMode.SAME_STEP)
    with pytest.raises(InputError, match="the final observation is lost"):
        rows_of(lambda: same_step([partial(Counter, 3)] * 2))

    def round_trip():  # ends where it began, in earnest
        return wrappers.TransformObservation(Counter(3), lambda count: count % 3, None)

    rows = rows_of(lambda: same_step([round_trip] * 2))
    assert rows["next", "observation"][0].flatten().tolist() == [1, 2, 0, 1]


def test_a_final_observation_that_is_the_next_first_one_is_named():
    class Aliasing(SelfResetting):
        def step(self, actions):
            observation, *signals, _ = super().step(actions)
            return observation, *signals, {"final_obs": observation}

    with pytest.raises(InputError, match="the final observation is lost"):
        rows_of(lambda: Aliasing(AutoresetMode.SAME_STEP, "final_obs"))


def test_an_observation_that_never_changes_may_be_its_own_final_one():
    class Bandit(SelfResetting):
        def step(self, actions):
            return self.count, np.ones(2), [True] * 2, [False] * 2, {"final_obs": self.count}

    assert rows_of(lambda: Bandit(None, None))["next", "terminated"].all()


def test_a_final_observation_counts_whatever_mode_is_declared():
    rows = rows_of(lambda: SelfResetting(AutoresetMode.NEXT_STEP, "final_obs"))
    assert rows["next", "observation"][0].flatten().tolist() == [1, 2, 3, 1]


@pytest.fixture
def register(monkeypatch):
    def register(**changes):
        spec = replace(gym.spec("MountainCarContinuous-v0"), **changes)
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return spec.id

    return register


@pytest.mark.parametrize("backend", ["batched", "gymnasium"])
def test_a_registered_limit_holds(register, backend):
    truncated = rows_of(register(max_episode_steps=7), 15, backend=backend)["next", "truncated"]
    assert (truncated.flatten().nonzero().flatten() + 1).tolist() == [7, 14]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"kwargs": {"goal_velocity": 1}}, "goal_velocity"),
        ({"entry_point": Counter}, "the entry point"),
        ({"max_episode_steps": None}, "the lack of a time limit"),
        (
            {"additional_wrappers": (WrapperSpec("Clip", "gymnasium.wrappers:ClipAction", {}),)},
            "Clip",
        ),
    ],
)
def test_any_other_registration_runs_on_gymnasium(register, changes, named):
    name = register(**changes)
    assert type(make_env(name)) is GymnasiumEnvs
    with pytest.raises(InputError, match=f"cannot take {named} from its registration"):
        make_env(name, backend="batched")


@pytest.mark.parametrize("name", ORIGINALS)
def test_the_usual_registrations_are_the_originals(name):
    assert not differences(RegisteredTask(gym.spec(name), {}))
