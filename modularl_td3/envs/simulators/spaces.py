"""A simulator's spaces as Gymnasium's, and which observation groups an actor may see."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from modularl_td3.errors import InputError

ACTOR_GROUPS = ("policy", "actor")  # Isaac Lab's name, and mjlab's
PRIVILEGED_WORDS = ("critic", "privileged", "teacher")


def has_tensors(observation: Any) -> bool:
    if isinstance(observation, Mapping):
        return any(map(has_tensors, observation.values()))
    return isinstance(observation, Tensor)


def space_of(observation: Any, num_envs: int, name: str = "observation") -> Space:
    """Read it off the tensors: declared spaces have no common type, and often a wrong dtype."""
    if isinstance(observation, Mapping):
        return spaces.Dict([(k, space_of(part, num_envs, k)) for k, part in observation.items()])
    if not isinstance(observation, Tensor) or observation.shape[:1] != (num_envs,):
        raise InputError(
            f"the simulator's {name!r} is {describe(observation)}, but must be a tensor with a "
            f"row for each of its {num_envs} environments. Convert it, or leave it out."
        )
    dtype = torch.float32 if observation.is_floating_point() else observation.dtype
    return spaces.Box(0, 1, observation.shape[1:], torch.empty(0, dtype=dtype).numpy().dtype)


def action_space_of(declared: Any, limit: float | None) -> Space:
    """Keep each action within ±`limit`. mjlab has a Box of its own."""
    if not hasattr(declared, "low"):
        if limit is not None:
            raise InputError(f"action_limit is for a Box, but actions are {declared}. Drop it.")
        return declared
    low, high = (np.broadcast_to(bound, declared.shape) for bound in (declared.low, declared.high))
    if limit is not None:
        low, high = np.maximum(low, -limit), np.minimum(high, limit)
        if (low >= high).any():
            raise InputError(f"action_limit is {limit}, which leaves none of {declared}. Raise it.")
    dtype = np.dtype(declared.dtype)
    return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype.type)


def actor_groups(groups: Sequence[str]) -> tuple[str, ...] | None:
    """Return the groups that an actor observes unless it is told otherwise. None is all."""
    named = [group for group in groups if group in ACTOR_GROUPS]
    plain = [group for group in groups if not any(w in group.lower() for w in PRIVILEGED_WORDS)]
    chosen = named or plain
    return tuple(chosen) if 0 < len(chosen) < len(groups) else None


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {list(value.shape)}"
    return f"a {type(value).__name__}"
