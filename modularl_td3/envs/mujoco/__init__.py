"""Gymnasium's MuJoCo tasks on MuJoCo Warp. Importing this imports neither Warp nor MuJoCo."""

import importlib

import torch

from modularl_td3.envs.base import BatchedEnv
from modularl_td3.errors import InputError, import_extra
from modularl_td3.suggestions import suggest

__all__ = ["TASKS", "make_task"]

_MODULES = {
    "HalfCheetah-v5": "half_cheetah",
    "Hopper-v5": "hopper",
    "Walker2d-v5": "walker2d",
    "Ant-v5": "ant",
    "Humanoid-v5": "humanoid",
    "InvertedPendulum-v5": "inverted_pendulum",
}
TASKS = tuple(_MODULES)


def make_task(env_id: str, *, num_envs: int = 1, device: torch.device | str = "cpu") -> BatchedEnv:
    """Build `num_envs` worlds of one of `TASKS`.

    >>> make_task("InvertedPendulum-v5", num_envs=8).reset()["observation"].shape
    torch.Size([8, 4])
    """
    if env_id not in TASKS:
        raise InputError(f"{env_id!r} is not a MuJoCo Warp task. {suggest(env_id, TASKS)}")
    import_extra("mujoco_warp", extra="warp", purpose=f"The batched {env_id}")
    module = importlib.import_module(f"{__name__}.{_MODULES[env_id]}")
    task = getattr(module, env_id.removesuffix("-v5"))
    return task(num_envs=num_envs, device=device)
