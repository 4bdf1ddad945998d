"""The tensors that make up an observation, and choosing among them by key."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor

from modularl_td3.errors import InputError
from modularl_td3.suggestions import suggest


@dataclass(frozen=True)
class Entry:
    """One tensor of one environment's observation."""

    key: NestedKey
    shape: tuple[int, ...]
    dtype: str = "float32"

    @classmethod
    def of(cls, key: NestedKey, value: Tensor) -> "Entry":
        return cls(key, tuple(value.shape), str(value.dtype).removeprefix("torch."))

    def check(self, value: Tensor | None) -> Tensor:
        if value is None:
            raise InputError(f"the input has no entry {self.key!r}, which the network reads.")
        if value.shape[value.ndim - len(self.shape) :] != self.shape:
            raise InputError(
                f"{self.key!r} has shape {list(value.shape)}, but the network was built for "
                f"{list(self.shape)} after any batch dimensions."
            )
        return value

    def flatten(self, value: Tensor | None) -> Tensor:
        """[..., *shape] -> [..., size]"""
        value = self.check(value)
        return value.flatten(-len(self.shape)) if self.shape else value.unsqueeze(-1)

    def zeros(self, *batch: int) -> Tensor:
        return torch.zeros((*batch, *self.shape), dtype=getattr(torch, self.dtype))


Values = Mapping[NestedKey, Tensor | None]


def size_of(entries: Sequence[Entry]) -> int:
    return sum(math.prod(entry.shape) for entry in entries)


def joined(entries: Sequence[Entry], values: Values, dtype: torch.dtype) -> Tensor:
    """Flatten the values of these entries into one tensor of shape [..., size]."""
    parts = [entry.flatten(values.get(entry.key)).to(dtype) for entry in entries]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def dotted(key: NestedKey) -> str:
    """Spell a key as a flag or ONNX does: ("camera", "pixels") is "camera.pixels"."""
    return key if isinstance(key, str) else ".".join(key)


def choose(setting: str, keys: Any, entries: Sequence[Entry]) -> tuple[NestedKey, ...]:
    """Return the keys of the entries that are at or below one of `keys`, in the entries' order."""
    keys = [keys] if isinstance(keys, str) else keys
    names = [dotted(entry.key) for entry in entries]
    if not (isinstance(keys, Sequence) and keys and all(map(_is_key, keys))):
        raise InputError(
            f"{setting} is {keys!r}, but must be a list of one or more of {', '.join(names)}."
        )
    chosen = set()
    for name in map(dotted, keys):
        below = {entry.key for entry in entries if name in _paths(entry.key)}
        if not below:
            raise InputError(
                f"{setting} has {name!r}, but the observation's entries are {', '.join(names)}. "
                + suggest(name, names)
            )
        chosen |= below
    return tuple(entry.key for entry in entries if entry.key in chosen)


def _is_key(key: object) -> bool:
    return isinstance(key, Sequence) and all(isinstance(part, str) for part in key)


def _paths(key: NestedKey) -> list[str]:
    """The names of an entry and of the groups that hold it."""
    parts = (key,) if isinstance(key, str) else key
    return [dotted(parts[: depth + 1]) for depth in range(len(parts))]
