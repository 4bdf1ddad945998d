"""The arrays that make up an observation of a Gymnasium space, and their keys and types."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from modularl_td3.columns import Key
from modularl_td3.errors import InputError

RESERVED = (
    *("action", "collector", "done", "is_init", "next", "reward", "terminated", "truncated"),
    *("priority_weight", "steps_to_next_obs"),
)


class Leaf(NamedTuple):
    """One array of an observation, and the tensor that it becomes."""

    key: Key
    path: tuple[str | int, ...]  # the indices that lead to it in Gymnasium's observation
    space: Space
    shape: tuple[int, ...]
    dtype: np.dtype

    def pick(self, observation: Any) -> Any:
        try:
            for index in self.path:
                observation = observation[index]
        except (KeyError, IndexError, TypeError) as error:
            raise InputError(
                f"the environment's observation lacks {self.key!r}, which its observation_space "
                "has. Make the two agree."
            ) from error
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
