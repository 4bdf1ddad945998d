"""What an environment shares, keeps or ignores must not falsify a run."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase, GymWrapper, ParallelEnv, SerialEnv, default_info_dict_reader

import modularl_td3 as td3
from tests.envs.simulators import ManiSkill, ManiSkillVector
from tests.recipes.runs import TINY_REPLAY, Walk
from tests.recipes.test_info_keys import short


@dataclass
class Config:
    mass: float = 5


def popping(config):
    return Walk(length=config.pop("mass", 1))


def halving(config):
    length = int(config[0] if isinstance(config, np.ndarray) else config.mass)
    config.fill(1) if isinstance(config, np.ndarray) else setattr(config, "mass", 1)
    return Walk(length=length)


@pytest.mark.parametrize(
    ("env", "config"), [(popping, {"mass": 5}), (halving, Config()), (halving, np.full(2, 5))]
)
@pytest.mark.parametrize("is_registered", [False, True])
def test_each_env_gets_its_own_arguments(env, config, is_registered, monkeypatch):
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", env))
    built = td3.make_env(
        "Mine-v0" if is_registered else env, num_envs=3, env_kwargs={"config": config}
    )
    assert [one.unwrapped.length for one in built.envs] == [5, 5, 5]


class Counting(EnvBase):
    """Row i ends at its `lengths[i]`-th step."""

    def __init__(self, lengths, obeys, noise=0):
        super().__init__(batch_size=[rows := len(lengths)], device="cpu")
        self.observation_spec = Composite(observation=Unbounded((rows, 1)), shape=[rows])
        self.action_spec, self.count = Bounded(-1, 1, (rows, 1)), torch.zeros(rows, 1)
        self.lengths, self.obeys, self.noise = torch.tensor(lengths)[:, None], obeys, noise

    def observe(self):
        return {"observation": self.count + self.noise * torch.rand_like(self.count)}

    def _reset(self, asked):
        rows = asked.get("_reset", None) if self.obeys and asked is not None else None
        self.count = self.count * (0 if rows is None else ~rows)
        return TensorDict(self.observe(), self.batch_size)

    def _step(self, step):
        self.count = self.count + 1
        after = {"reward": self.count.clone(), "done": self.count >= self.lengths}
        return TensorDict(self.observe() | after, self.batch_size)

    def _set_seed(self, seed):
        torch.manual_seed(seed)


@pytest.mark.parametrize(("lengths", "noise"), [([3, 5], 0), ([5, 4], 0.1), ([6, 6, 1, 6], 0)])
def test_an_env_that_resets_every_row_is_named_before_a_false_transition(lengths, noise, tmp_path):
    def train(out, *arguments):
        run = td3.train(
            lambda: Counting(*arguments, noise), **TINY_REPLAY, steps=40, out=tmp_path / out
        )
        rows = run.replay_buffer[:]
        return (rows["next", "observation"].floor() - rows["observation"].floor()).unique().tolist()

    assert train("obeys", lengths, True) == train("together", [4, 4], False) == [1]
    with pytest.raises(td3.InputError, match="resets every row"):
        train("ignores", lengths, False)


class Totals(gym.vector.VectorWrapper):
    """A user's wrapper, which keeps each row's return in a list."""

    def reset(self, **options):
        self.totals = [0] * self.num_envs
        return super().reset(**options)

    def step(self, actions):
        *step, _ = super().step(actions)
        self.totals = [total + reward for total, reward in zip(self.totals, step[1], strict=True)]
        return *step, {"episode": {"r": np.array(self.totals), "_r": step[2] | step[3]}}


@pytest.mark.parametrize("wrapper", [gym.wrappers.vector.RecordEpisodeStatistics, Totals])
@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
def test_a_vector_wrapper_keeps_its_state_of_the_other_rows(wrapper, mode):
    members = [lambda: Walk(length=2), lambda: Walk(length=5)]
    env = td3.make_env(lambda: wrapper(gym.vector.SyncVectorEnv(members, autoreset_mode=mode)))
    env.rollout(5, break_when_any_done=False)
    assert env.info_means.take()["info/episode/r"] == (2 + 2 + 5) / 3


def reading():
    return GymWrapper(short()).set_info_dict_reader(default_info_dict_reader(["cost"]))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "env",
    [
        reading,
        lambda: SerialEnv(2, reading),
        lambda: ParallelEnv(1, reading, mp_start_method="fork"),
    ],
)
def test_what_is_read_from_the_info_is_no_input_unless_named(env):
    built = td3.make_env(env)
    assert td3.Architecture.from_env(built).observation_keys == ["observation"]
    assert td3.Architecture.from_env(built, actor_keys=["cost"]).observation_keys == ["cost"]
    built.close()


@pytest.mark.parametrize(
    "simulator", [ManiSkill, ManiSkillVector, lambda n: ManiSkillVector(n, auto_reset=False)]
)
def test_a_success_in_maniskill_is_bootstrapped_from(simulator):
    env = td3.make_env(lambda: simulator(2), action_limit=1)
    after = env.step(env.reset().set("action", torch.ones_like(env.action_spec.zero())))["next"]
    assert (after["truncated"].all(), after["terminated"].any()) == (True, False)


@pytest.mark.parametrize(("drawn", "expected"), [(0.8, 204), (204.0, 204), (True, 255), (-1, None)])
def test_a_frame_is_scaled_to_bytes(drawn, expected):
    env = td3.make_env(type("Drawn", (Walk,), {"render": lambda _: np.full((2, 2, 3), drawn)}))
    if expected is None:
        with pytest.raises(td3.InputError, match="draws values from -1"):
            env.frame()
    else:
        assert env.frame().dtype == np.uint8
        assert (env.frame() == expected).all()


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 15), (100, 103)])
def test_an_image_is_scaled_by_its_bounds(low, high):
    def action(low, high):
        env = type("Lit", (Walk,), {"observation_space": Box(low, high, (16, 16), np.uint8)})
        saved = td3.Architecture.from_env(td3.make_env(env)).to_json()
        torch.manual_seed(0)
        return td3.make_actor(td3.Architecture.from_json(saved))(
            (low + (high - low) * torch.eye(16)).to(torch.uint8)
        )

    torch.testing.assert_close(action(low, high), action(0, 255))
