"""Tells whether the Python values that a graph has baked in are still the same."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import Enum
from itertools import chain, repeat, starmap
from operator import attrgetter, is_
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict.nn import interaction_type, skip_existing

from modularl_td3.internals.pytorch import global_hooks

SCALARS = (int, float, complex, str, bytes, NoneType, Enum, np.generic, range, torch.device)

requires_grad = attrgetter("requires_grad")


def attribute(owner: object, name: str) -> Any:
    return getattr(owner, name, None)


def entries(container: Any) -> Iterable[Any]:
    return dict.values(container) if isinstance(container, dict) else container


class Read(NamedTuple):
    """`look(*where)` gave `value`.

    That is an attribute, if `where` is an object and a name. Of an object alone, it is all its
    `entries`, or a measure such as its length.
    """

    label: str
    look: Callable[..., Any]
    where: tuple
    value: Any

    def has_changed(self) -> bool:
        now = self.look(*self.where)
        if self.look is entries:
            return not _same(tuple(now), self.value)
        return now != self.value if len(self.where) == 1 else not _same(now, self.value)


class Guard:
    def __init__(self, reads: list[Read]) -> None:
        self._reads = reads
        groups = defaultdict(list)
        for read in reads:
            groups[read.look].append(read)
        # Laid out so that the loops of `holds` run in C. `_values` has the order of `_now`.
        containers = [read for read in groups.pop(entries, []) if read.value]
        self._entries = [entries(*read.where) for read in containers]  # live views
        self._values = [value for read in containers for value in read.value]
        self._empty = [read.where[0] for read in groups[len] if not read.value]
        groups[len] = [read for read in groups[len] if read.value]
        self._measures, self._lookups = [], []
        for look, group in filter(lambda item: item[1], groups.items()):
            columns: list[Any] = [*zip(*(read.where for read in group), strict=True)]
            values = [read.value for read in group]
            if len(columns) == 1:
                self._measures.append((look, columns[0], values))
            else:
                quick = (getattr, *columns, repeat(None)) if look is attribute else (look, *columns)
                self._lookups.append(quick)
                self._values += values

    def holds(self) -> bool:
        if any(self._empty) or any(list(map(f, of)) != old for f, of, old in self._measures):
            return False
        if all(map(is_, self._now(), self._values)):
            return True
        if not all(map(_same, now := list(self._now()), self._values)):
            return False
        self._values = now
        return True

    def changes(self) -> list[Read]:
        return [read for read in self._reads if read.has_changed()]

    def _now(self) -> Iterable[Any]:
        return chain(*self._entries, *starmap(map, self._lookups))


def surroundings() -> tuple:
    """The settings inside PyTorch and TensorDict that change what a step does."""
    autocast = torch.is_autocast_enabled
    return (
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        autocast("cpu") and torch.get_autocast_dtype("cpu"),
        autocast("cuda") and torch.get_autocast_dtype("cuda"),
        interaction_type(),
        bool(skip_existing()),
        *chain.from_iterable(global_hooks()),
    )


def _same(one: Any, other: Any) -> bool:
    """Tells 1 from 1.0 and True, and takes one NaN for another."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return isinstance(one, SCALARS) and repr(one) == repr(other)
