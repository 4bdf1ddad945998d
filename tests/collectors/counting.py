"""An env whose observations say where they come from, and a policy with every acting module."""

import gymnasium as gym
import numpy as np
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import Bounded, Categorical
from torchrl.envs import GymWrapper, InitTracker, TransformedEnv

import modularl_td3 as td3

LENGTH, DECAY, WIDTH = 7, 20, 2000


class Counting(gym.Env):
    observation_space = gym.spaces.Box(0, 2**24, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.state = np.array([np.random.default_rng().integers(1, 2**24), 0], np.float32)
        return self.state.copy(), {}

    def step(self, action):
        self.state[1] += 1
        return self.state.copy(), 1.0, False, self.state[1] == LENGTH, {}


def make_counting_env():
    return TransformedEnv(GymWrapper(Counting()), InitTracker())


class Still(nn.Linear):
    def forward(self, observation):
        zeros = 0 * super().forward(observation)
        wide = zeros.expand(*zeros.shape[:-1], WIDTH)
        return zeros, zeros, zeros, wide, zeros[..., 0].long()


def make_policy():
    shape = td3.Architecture.from_env(make_counting_env(), history=3)
    box, decay = Bounded(-1, 1, (1,)), {"final_sigma": 0, "decay_steps": DECAY}
    keys = ["action", "gaussian", "ou", "per_episode", "greedy"]
    return TensorDictSequential(
        td3.HistoryWindow(shape),
        TensorDictModule(Still(2, 1), ["observation"], keys),
        td3.GaussianNoise(box, sigma=0.3, **decay, action_key="gaussian"),
        td3.OUNoise(box, theta=0, sigma=0.1, **decay, action_key="ou"),
        td3.EpisodeNoise(Bounded(-1, 1, (WIDTH,)), sigma_max=0.2, action_key="per_episode"),
        td3.EpsilonGreedy(Categorical(99), final_epsilon=0, decay_steps=DECAY, action_key="greedy"),
    )
