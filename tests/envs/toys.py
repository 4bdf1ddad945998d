"""Small environments whose right transitions are obvious, and ways to drive any batched env."""

from contextlib import contextmanager
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box

from modularl_td3.envs.make import make_env
from modularl_td3.envs.tensor_env import TensorEnv


class Counter(gym.Env):
    """Observes the steps since its reset, always in one and the same array."""

    observation_space = Box(0, 100, (1,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, length=2, truncates=False):
        self.length, self.truncates = length, truncates
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        action[:] = 99  # the stored action must not follow
        self.count += 1
        ended = bool(self.count[0] == self.length)
        return self.count, 1.0, ended and not self.truncates, ended and self.truncates, {}


class Slider(TensorEnv):
    """Moves by its action, and terminates beyond ±1."""

    observation_space = Box(-2, 2, (1,))
    action_space = Box(-1, 1, (1,))
    max_episode_steps = 4

    def initial_state(self, random):
        return {"position": random.uniform(-1, 1)}

    def transition(self, state, action):
        position = state["position"] + action
        return {"position": position}, -position.abs(), position.abs() > 1

    def observe(self, state):
        return state["position"]


def meta_env(env_id, num_envs):
    with mock.patch("torch.allclose", return_value=False):  # TorchRL's Bounded reads its bounds
        return make_env(env_id, num_envs=num_envs, device="meta")


@contextmanager
def no_host_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def rows(*flags):
    return torch.tensor(flags, dtype=torch.bool)[:, None]


def random_actions(env, steps):
    return env.action_spec.rand((steps,))


def play(env, actions):
    """Step and reset as a collector does; return all that it saw as [time, env, feature]."""
    seen = []
    for action in actions:
        observation, *signals = env.advance(action)
        after_reset = env.restart(signals[1] | signals[2])
        seen.append(torch.cat([*observation.values(), *signals, *after_reset.values()], -1))
    return torch.stack(seen)
