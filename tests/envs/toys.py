"""Small environments whose right transitions are obvious, and ways to drive any batched env."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase

from modularl_td3.collectors.device import DeviceCollector
from modularl_td3.envs.make import make_env
from modularl_td3.envs.tensor_env import TensorEnv

forked = partial(AsyncVectorEnv, context="fork")
BATCHINGS = {
    "single": lambda make: make(),
    "wrapped": lambda make: VectorWrapper(SyncVectorEnv([make] * 2)),
    "async": lambda make: forked([make] * 2),
}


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


def started(source, backend="batched", *, num_envs=3, seed=0, device="cpu"):
    env = make_env(source, num_envs=num_envs, device=device, backend=backend, seed=seed)
    env.reset()
    return env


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


def rows_of(source, steps=4, **options):
    env = make_env(source, **options)
    try:
        policy = lambda row: row.set("action", env.action_spec.zero())  # noqa: E731
        return DeviceCollector(
            env, policy, frames_per_batch=steps * env.numel(), compile=False
        ).next()
    finally:
        env.close(raise_if_closed=False)


def play(env, actions):
    """Step and reset as a collector does; return all that it saw as [time, env, feature]."""
    seen = []
    for action in actions:
        observation, *signals = env.advance(action)
        after_reset = env.restart(signals[1] | signals[2])
        seen.append(torch.cat([*observation.values(), *signals, *after_reset.values()], -1))
    return torch.stack(seen)
