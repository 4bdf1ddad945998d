"""MuJoCo models in batches. Importing this imports neither Warp nor MuJoCo."""

import torch

from modularl_td3.envs.base import BatchedEnv
from modularl_td3.envs.mujoco import tasks
from modularl_td3.errors import InputError
from modularl_td3.suggestions import suggest

__all__ = ["TASKS", "make_task"]

TASKS = (
    "HalfCheetah-v5",
    "Hopper-v5",
    "Walker2d-v5",
    "Ant-v5",
    "Humanoid-v5",
    "InvertedPendulum-v5",
)


def make_task(env_id: str, *, num_envs: int = 1, device: torch.device | str = "cpu") -> BatchedEnv:
    """Build `num_envs` worlds of one of `TASKS`.

    >>> make_task("InvertedPendulum-v5", num_envs=8).reset()["observation"].shape
    torch.Size([8, 4])
    """
    if env_id not in TASKS:
        raise InputError(f"{env_id!r} is not a MuJoCo Warp task. {suggest(env_id, TASKS)}")
    return getattr(tasks, env_id.removesuffix("-v5"))(num_envs=num_envs, device=device)
