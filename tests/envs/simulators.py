"""Small models of how Isaac Lab, mjlab and ManiSkill step, reset and report.

Row i counts its steps, and times out at step i + 3. It terminates on an action above 0.9. The
reward is the count. As in the originals, every step is written into the same tensors.
"""

import math
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch


class Counters:
    groups = ("policy", "critic")

    def __init__(self, num_envs, device="cpu", **cfg):
        self.num_envs, self.device, self.cfg = num_envs, device, SimpleNamespace(**cfg)
        self.single_action_space = gym.spaces.Box(-np.inf, np.inf, (1,))
        self.count = torch.zeros(num_envs, device=device)
        self.reward = torch.zeros_like(self.count)
        self.tensors = {group: self.count.new_zeros(num_envs, 1) for group in self.groups}
        self.seeds, self.closed = [], False

    def observe(self):
        for scale, tensor in zip((1, -1), self.tensors.values(), strict=False):
            tensor.copy_(scale * self.count[:, None])
        return self.tensors

    def copied(self):
        return {group: tensor.clone() for group, tensor in self.observe().items()}

    def move(self, action):
        assert isinstance(action, torch.Tensor) and not self.closed
        self.reward.copy_(self.count.add_(1))
        limits = torch.arange(self.num_envs, device=self.device) + 3
        return self.reward, action[:, 0] > 0.9, self.count >= limits

    def reset(self, seed=None, options=None):
        self.seeds += [] if seed is None else [seed]
        self.count.zero_()
        return self.observe(), {}

    def step(self, action):
        reward, terminated, truncated = self.move(action)
        info = self.report(terminated | truncated)
        self.count.masked_fill_(terminated | truncated, 0)
        return self.observe(), reward, terminated, truncated, info

    def report(self, ended):
        return {}

    def close(self):
        self.closed = True


class IsaacLab(Counters, gym.Env):
    instances = 0

    def __init__(self, num_envs, device="cpu", **cfg):
        if IsaacLab.instances:
            raise RuntimeError("There is a simulation already.")
        IsaacLab.instances += 1
        super().__init__(num_envs, device, **cfg)
        self.sim = SimpleNamespace(clear_instance=None)

    def report(self, ended):
        return {"final_obs": self.copied()} if getattr(self.cfg, "compute_final_obs", 0) else {}

    def close(self):
        super().close()
        IsaacLab.instances -= 1


class Mjlab(Counters):
    groups = ("actor", "critic")

    def __init__(self, num_envs, device="cpu", auto_reset=True):
        super().__init__(num_envs, device, auto_reset=auto_reset)
        self.single_action_space = SimpleNamespace(
            shape=(1,), dtype="float32", low=-math.inf, high=math.inf
        )

    def reset(self, *, seed=None, env_ids=None, options=None):
        if env_ids is None:
            return super().reset(seed)
        self.count[env_ids] = 0
        return self.observe(), {}

    def step(self, action):
        if self.cfg.auto_reset:
            return super().step(action)
        signals = self.move(action)
        return self.observe(), *signals, {}


class ManiSkill(Counters, gym.Env):
    groups = ("state",)
    reconfiguration_freq = 0

    def observe(self):
        return super().observe()["state"]

    def reset(self, seed=None, options=None):
        if "env_idx" not in (options or {}):
            return super().reset(seed)
        self.count[options["env_idx"]] = 0
        return self.observe(), {}

    def step(self, action):
        signals = self.move(action)
        return self.observe(), *signals, {}


class ManiSkillVector(gym.vector.VectorEnv):
    def __init__(self, num_envs, auto_reset=True):
        self._env, self.num_envs, self.auto_reset = ManiSkill(num_envs), num_envs, auto_reset
        self.reset, self.close = self._env.reset, self._env.close

    @property
    def unwrapped(self):
        return self._env

    def step(self, action):
        observation, reward, terminated, truncated, info = self._env.step(action)
        if self.auto_reset and (ended := terminated | truncated).any():
            info = {"final_observation": observation.clone()}
            observation, _ = self.reset(options={"env_idx": ended.nonzero()[:, 0]})
        return observation, reward, terminated, truncated, info


class Masked(Counters):
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}  # noqa: RUF012

    def reset(self, seed=None, options=None):
        self.count[(options or {}).get("reset_mask", slice(None))] = 0
        return self.observe(), {}

    def step(self, action):
        signals = self.move(action)
        return self.observe(), *signals, {}
