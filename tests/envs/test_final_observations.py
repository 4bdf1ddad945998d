"""Gymnasium vector envs that reset themselves."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode

from modularl_td3 import InputError, make_env
from tests.envs.toys import Counter, forked, rows_of

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class SelfResetting(gym.vector.VectorEnv):
    num_envs = 2
    single_observation_space = single_action_space = gym.spaces.Box(0, 9, (1,))
    observation_space = action_space = gym.spaces.Box(0, 9, (2, 1))

    def __init__(self, mode, key):
        self.metadata, self.key = {"autoreset_mode": mode} if mode else {}, key

    def reset(self, *, seed=None, options=None):
        self.count = np.zeros((2, 1), np.float32)
        return self.count, {}

    def step(self, actions):
        final = self.count + 1
        self.count, ended = final % 3, final[:, 0] == 3
        return self.count, np.ones(2), ended & False, ended, {self.key: final}


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP])
def test_one_without_final_observations_is_named(mode):
    with pytest.raises(InputError, match="no final observation"):
        make_env(lambda: SelfResetting(mode, "other")).rollout(4)


@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP])
def test_one_with_them_gives_true_rows(mode, key):
    rows = make_env(lambda: SelfResetting(mode, key)).rollout(4, break_when_any_done=False)
    assert rows["next", "observation"][0].flatten().tolist() == [1, 2, 3, 1]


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
