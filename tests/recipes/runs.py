"""Runs small enough for a test, and ways to compare them."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box
from torch.utils._pytree import tree_flatten

from modularl_td3.storage.checkpoints import Checkpoints
from modularl_td3.storage.metrics_file import read_metrics

ROOT = Path(__file__).parents[2]
TINY = {
    "preset": False,
    "compile": False,
    "hidden_sizes": (8,),
    "batch_size": 8,
    "frames_per_batch": 20,
    "log_every": 20,
    "eval_every": 0,
}
TINY_REPLAY = TINY | {"buffer_size": 100, "warmup_steps": 20, "updates_per_step": 0.15}
WINDOW = {"history": 3, "history_size": 8}
PRUNING = {"prune_sparsity": 0.5, "prune_amount": 0.3, "prune_start": 40, "prune_every": 40}

# Between them, these hold every kind of state that a run has.
CASES = {
    "td3": TINY_REPLAY | {"env": "Pendulum-v1", "num_envs": 2, "n_steps": 3} | PRUNING,
    "td3-modern": TINY_REPLAY | {"env": "Pendulum-v1", "backend": "gymnasium", "num_envs": 2},
    "td3-cross": TINY_REPLAY | {"env": "Pendulum-v1", "num_envs": 2, "critic_hidden_sizes": (8,)},
    "td3-dense": TINY_REPLAY
    | {"env": "Hopper-v5", "hidden_sizes": (8, 8), "replay": "lap", "lr_decay_updates": 20},
    "td3-memories": TINY_REPLAY
    | {
        "env": "InvertedPendulum-v5",
        "replay": "prioritized",
        "n_steps": 2,
        "recent_share": 0.2,
        "noise_decay_steps": 100,
    },
    "td3-bc": TINY_REPLAY | {"env": "Pendulum-v1", "offline": False},
    "rebrac": TINY_REPLAY | {"env": "Pendulum-v1", "offline": False, "n_steps": 2},
    "fast-td3": TINY_REPLAY | {"env": "MountainCarContinuous-v0", "num_envs": 4, "atoms": 11},
    "td7": TINY_REPLAY
    | {
        "env": "Pendulum-v1",
        "env_kwargs": {"max_episode_steps": 13},
        "updates_per_step": 0.3,
        "target_every": 4,
        "judged_episodes": 2,
        "judging_start": 60,
    },
    "ddpg": TINY_REPLAY | {"env": "PendulumNoVel-v1", "backend": "gymnasium"} | WINDOW,
    "dqn": TINY_REPLAY | {"env": "CartPole-v1", "backend": "gymnasium", "n_steps": 3},
    "ppo-transformer": TINY | {"env": "CartPoleNoVel-v1", "num_envs": 2, "epochs": 2} | WINDOW,
}


class Walk(gym.Env):
    """A user's env: its state is nothing that a checkpoint could know of."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, fault=None, at=0, length=1000):
        self.fault, self.at, self.length, self.total = fault, at, length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count, self.total = self.count + 1, self.total + 1
        result = {"observation": self.count, "reward": 1.0}
        if self.total == self.at:
            result |= self.fault()
        ended = self.count == self.length
        return np.float32([result["observation"]]), result["reward"], False, ended, {}


def python(*arguments, **options):
    options = {"cwd": ROOT, "capture_output": True, "text": True, "timeout": 900} | options
    return subprocess.run([sys.executable, *map(str, arguments)], **options)


def assert_same_run(path, other):
    """Bit for bit: the last checkpoints, and all metrics but the clock's."""
    states = [Checkpoints(folder / "checkpoints").load() for folder in (path, other)]
    (ours, structure), (theirs, expected) = (
        tree_flatten({part: state.get(part) for part in ("step", "algorithm", "collector")})
        for state in states
    )
    assert structure == expected
    for value, wanted in zip(ours, theirs, strict=True):
        same = torch.equal(value, wanted) if torch.is_tensor(value) else value == wanted
        assert same, (value, wanted)
    tables = [read_metrics(folder / "metrics.csv") for folder in (path, other)]
    for name in tables[0].keys() - {"seconds", "steps_per_second"}:
        np.testing.assert_array_equal(tables[0][name], tables[1][name], err_msg=name)
