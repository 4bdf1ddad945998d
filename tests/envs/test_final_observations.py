"""Gymnasium vector envs that reset themselves."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from modularl_td3 import InputError, make_env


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
