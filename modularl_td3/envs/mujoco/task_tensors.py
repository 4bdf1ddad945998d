"""Checks the tensors that a task's methods return, and keeps them in fixed memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from modularl_td3.errors import InputError


@dataclass(frozen=True)
class TaskTensors:
    task: str
    worlds: int

    def checked(self, name: str, value: Any, shape: tuple[int, ...]) -> Tensor:
        """Nothing is broadcast, as [worlds] against [worlds, 1] would mix the worlds up."""
        if isinstance(value, Tensor) and tuple(shape) in (value.shape, (*value.shape, 1)):
            return value.reshape(shape)
        found = f"of shape {list(value.shape)}" if torch.is_tensor(value) else f"{value!r}"
        raise InputError(
            f"In {self.task}, {name} is {found}, but must be a tensor of shape {list(shape)}: "
            "one row for each world."
        )

    def keep(self, kept: dict, new: Mapping, mask: Tensor | None, dtype: Any = None) -> None:
        """Write into the tensors of `kept`, which the first call makes."""
        copies = {}  # first, since one entry may be the next value of another
        for name, value in new.items():
            if not isinstance(value, Tensor) or value.shape[:1] != (self.worlds,):
                self.checked(repr(name), value, (self.worlds, 1))
            copies[name] = value.to(
                dtype or value.dtype, memory_format=torch.contiguous_format, copy=True
            )
        for name, value in copies.items():
            if name not in kept:
                kept[name] = value[:, None] if dtype and value.ndim == 1 else value
            elif torch.can_cast(value.dtype, kept[name].dtype):
                write_rows(kept[name], self.checked(repr(name), value, kept[name].shape), mask)
            else:
                raise InputError(
                    f"In {self.task}, {name!r} began as {kept[name].dtype}, which cannot hold a "
                    f"{value.dtype}. Start it in that type."
                )


def write_rows(target: Tensor, value: Tensor, mask: Tensor | None) -> None:
    rows = None if mask is None else mask.reshape(-1, *[1] * (target.ndim - 1))
    target.copy_(value if rows is None else value.where(rows, target))


def noise_spreads(noise: Any, entries: Mapping[Any, Tensor]) -> dict[str, Tensor]:
    """Return the standard deviations that `observation_noise` gives, for the entries with any."""
    shapes = {name: list(value.shape[1:]) for name, value in entries.items()}
    given = noise if isinstance(noise, Mapping) else dict.fromkeys(entries, noise)
    spreads = {name: torch.as_tensor(one, dtype=torch.float32) for name, one in given.items()}
    for name, spread in spreads.items():
        fits = name in shapes and list(spread.shape) in ([], shapes[name])
        if not (fits and (spread >= 0).all()):
            raise InputError(
                f"observation_noise is {noise!r}, but must be 0 or more: one number, or one for "
                f"each feature, of the entries {shapes}."
            )
    return {name: one.to(entries[name].device) for name, one in spreads.items() if one.any()}
