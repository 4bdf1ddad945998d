"""Small data sets, and settings for offline runs that are small enough for a test."""

import numpy as np
import torch

from modularl_td3 import make_env

TINY_OFFLINE = {
    "preset": False,
    "compile": False,
    "hidden_sizes": (8,),
    "batch_size": 8,
    "frames_per_batch": 4,
    "log_every": 4,
    "steps": 8,
}


def write_log(path, env="Pendulum-v1", episodes=4, length=10, **changed):
    """Random actions, under D4RL's names."""
    torch.manual_seed(0)
    built = make_env(env, num_envs=episodes, seed=0, env_kwargs={"max_episode_steps": length})
    rows = built.rollout(length).reshape(-1)
    arrays = {
        "observations": rows["observation"],
        "actions": rows["action"],
        "rewards": rows["next", "reward"][:, 0],
        "next_observations": rows["next", "observation"],
        "terminals": rows["next", "terminated"][:, 0],
        "timeouts": rows["next", "truncated"][:, 0],
    }
    np.savez(path, **{name: array.numpy() for name, array in arrays.items()} | changed)
    return path


def write_counting_log(path, lengths=(3, 2), terminal=(0,)):
    """Episode k observes 10k + 1, 10k + 2, ..., and each step's reward is its observation."""
    counts = np.float32([10 * k + t + 1 for k, n in enumerate(lengths) for t in range(n)])
    ends = np.zeros((2, len(counts)), bool)
    for k, last in enumerate(np.cumsum(lengths) - 1):
        ends[int(k not in terminal), last] = True
    np.savez(
        path,
        observations=counts[:, None],
        actions=np.linspace(-1, 1, len(counts), dtype=np.float32)[:, None],
        rewards=counts,
        next_observations=counts[:, None] + 1,
        terminals=ends[0],
        timeouts=ends[1],
    )
    return path
