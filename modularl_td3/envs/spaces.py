"""Gymnasium's spaces as TorchRL's specs."""

import numpy as np
import torch
from gymnasium import Space, spaces
from torchrl.data import Binary, Bounded, Categorical, Composite, TensorSpec, Unbounded

from modularl_td3.errors import InputError
from modularl_td3.leaves import leaves


def observation_spec(space: Space, num_envs: int, device: torch.device) -> Composite:
    """Leave out the bounds: many environments step outside those that they declare."""
    spec = Composite(shape=(num_envs,), device=device)
    for leaf in leaves(space):
        shape = (num_envs, *leaf.shape)
        dtype = torch.from_numpy(np.empty(0, leaf.dtype)).dtype
        kind = Binary if dtype == torch.bool else Unbounded
        spec[leaf.key] = kind(shape=shape, dtype=dtype, device=device)
    return spec


def action_spec(space: Space, num_envs: int, device: torch.device) -> TensorSpec:
    """A Box keeps its bounds, infinite ones too. A Discrete action is an index from 0."""
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n), shape=(num_envs,), dtype=torch.int64, device=device)
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        shape = (num_envs, *(space.shape or (1,)))
        low, high = (
            torch.tensor(bound).float().expand(shape).clone() for bound in (space.low, space.high)
        )
        return Bounded(low, high, shape=shape, dtype=torch.float32, device=device)
    raise InputError(
        f"the action space is {space}, but only a Box of floats or a Discrete can be used. "
        "Wrap the environment in gymnasium.wrappers.TransformAction with one of those."
    )
