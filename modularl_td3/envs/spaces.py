"""Gymnasium's spaces as TorchRL's specs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torchrl.data import Binary, Bounded, Categorical, Composite, TensorSpec, Unbounded

from modularl_td3.columns import Key
from modularl_td3.errors import InputError

RESERVED = ("action", "collector", "done", "is_init", "next", "reward", "terminated", "truncated")


class Leaf(NamedTuple):
    """One array of an observation, and the tensor that it becomes."""

    key: Key
    path: tuple[str | int, ...]  # the indices that lead to it in Gymnasium's observation
    space: Space
    shape: tuple[int, ...]
    dtype: np.dtype

    def pick(self, observation: Any) -> Any:
        for index in self.path:
            observation = observation[index]
        return observation


def leaves(space: Space, path: tuple[str | int, ...] = ()) -> Iterator[Leaf]:
    """Walk an observation space. A Dict's entries keep their names; a Tuple's are numbered."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for name, part in parts:
            yield from leaves(part, (*path, name))
        return
    names = tuple(map(str, path))
    if not path or isinstance(path[0], int):
        names = ("observation", *names)
    if names[0] in RESERVED:
        raise InputError(
            f"the observation has an entry named {names[0]!r}, a key that TorchRL uses itself. "
            "Rename it with gymnasium.wrappers.TransformObservation."
        )
    key = names[0] if len(names) == 1 else names
    if isinstance(space, spaces.Discrete):
        yield Leaf(key, path, space, (int(space.n),), np.dtype(np.float32))
    elif isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
        dtype = np.dtype(np.float32 if space.dtype == np.float64 else space.dtype)
        yield Leaf(key, path, space, space.shape or (1,), dtype)
    else:
        raise InputError(
            f"the observation {key!r} is a {space}, which has no fixed tensor form. "
            "Turn it into a Box with gymnasium.wrappers.TransformObservation."
        )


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
