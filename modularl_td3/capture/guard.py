"""Notices when objects no longer hold what a graph of them has baked in."""

from collections import deque
from collections.abc import Collection, Iterable
from enum import Enum
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, NoneType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import interaction_type, skip_existing
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from modularl_td3.capture.reach import REGISTRIES, may_enter, watched_names, watched_slots
from modularl_td3.internals.pytorch import TENSOR_HOOKS, global_hooks

SCALARS = (int, float, complex, str, bytes, NoneType, Enum, np.generic, range, torch.device)
# What is larger counts as data. It is known by its identity, and its contents are not checked.
MOST_ARRAY_BYTES, MOST_ENTRIES, MOST_ENTRIES_IN_ALL = 2**16, 1000, 5000

_MISSING = object()


def surroundings() -> tuple:
    """The global settings that change what a step does."""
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


class Guard:
    """All that some objects hold at one moment, by paths such as "Actor.layers[1].p".

    What lies at the paths in `ignored` is left out.
    """

    def __init__(self, watch: Iterable[object], ignored: Collection[str] = ()) -> None:
        self.tensors: list[Tensor] = []
        self.optimizers: dict[str, Optimizer] = {}
        self._contents: dict[str, object] = {}
        self._logs: dict[str, list[int]] = {}  # the entries of whatever may be a log
        # What `holds` reads, laid out so that its loops run in C.
        self._dicts: list[dict] = []
        self._keys: list[Any] = []
        self._objects: list[object] = []
        self._attributes: list[str] = []
        self._sequences: list[Any] = []
        self._sized: list[Any] = []
        self._arrays: list[np.ndarray] = []

        self._ignored, self._room = ignored, MOST_ENTRIES_IN_ALL
        self._seen: dict[int, tuple[str, object]] = {}
        self._queue: deque[tuple[str, Any, type | None]] = deque()
        for index, root in enumerate(watch):
            self._queue.append((f"{type(root).__name__}{f'#{index}' if index else ''}", root, None))
        while self._queue:  # breadth first, so that room runs out far from the roots
            path, value, holder = self._queue.popleft()
            self._contents[path] = None if path in ignored else self._visit(path, value, holder)

        self._empty = [sized for sized in self._sized if not len(sized)]
        self._sized = [sized for sized in self._sized if len(sized)]
        self._names = [(d, set(d)) for d in (*self._sized, *self._empty) if isinstance(d, dict)]
        self._values, self._layout = list(self._current_values()), self._current_layout()
        self._bytes = list(map(np.ndarray.tobytes, self._arrays))
        # Equal for two guards when one graph serves both. The ids last, as we hold the objects.
        self.key = frozenset(self._contents.items())

    def holds(self) -> bool:
        """A check quick enough for every call. After False, compare `key` with a new guard's."""
        if any(self._empty) or self._current_layout() != self._layout or not self.arrays_hold():
            return False
        if all(map(is_, self._current_values(), self._values)):
            return True
        values = list(self._current_values())
        for new, old in zip(values, self._values, strict=True):
            if new is not old and not _equal_constants(new, old):
                return False
        self._values = values
        return True

    def arrays_hold(self) -> bool:
        return list(map(np.ndarray.tobytes, self._arrays)) == self._bytes

    def restore(self) -> None:
        """Put back the attributes and the dicts' entries."""
        for owner, names in self._names:
            for name in owner.keys() - names:
                del owner[name]
        values = iter(self._values)
        for owner, name, value in zip(self._dicts, self._keys, values, strict=False):
            owner[name] = value
        for holder, name, value in zip(self._objects, self._attributes, values, strict=False):
            if getattr(holder, name, _MISSING) is not value:
                setattr(holder, name, value)

    def changes(self, earlier: "Guard") -> list[str]:
        """The paths at which the two differ, the shortest first."""
        return sorted({path for path, _ in self.key ^ earlier.key}, key=lambda p: (len(p), p))

    def appended(self, earlier: "Guard") -> set[str]:
        """The paths of the lists that have grown at their end, and of the deques that moved."""
        return {
            path
            for path, entries in self._logs.items()
            if (before := earlier._logs.get(path, entries)) != entries
            and (entries[: len(before)] == before or self._contents[path] == (deque, len(before)))
        }

    def _current_values(self) -> Iterable[Any]:
        return chain(
            map(dict.get, self._dicts, self._keys),
            map(getattr, self._objects, self._attributes, [_MISSING] * len(self._objects)),
            chain.from_iterable(self._sequences),
        )

    def _current_layout(self) -> list[int]:
        return [
            *map(len, self._sized),
            *map(Tensor.data_ptr, self.tensors),
            *map(attrgetter("requires_grad"), self.tensors),
        ]

    def _visit(self, path: str, value: Any, holder: type | None) -> object:
        """Describe `value`, and queue what it holds. `holder` is None for a root."""
        if _is_constant(value):
            return _constant(value)
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = (path, value)
        kind = type(value)
        if isinstance(value, Tensor):
            return self._visit_tensor(path, value)
        if isinstance(value, np.ndarray) and value.nbytes <= MOST_ARRAY_BYTES:
            self._arrays.append(value)
            return value.dtype, value.shape, value.tobytes()
        if isinstance(value, FunctionType | MethodType | partial):
            return self._visit_function(path, value, holder or kind)
        if isinstance(value, type | BuiltinFunctionType):
            return value
        if isinstance(value, dict | list | tuple | set | frozenset | deque):
            return self._visit_container(path, value, holder or kind)
        if isinstance(value, nn.Module | TensorDictBase) or holder is None:
            return self._visit_object(path, value)
        if holder is not FunctionType and may_enter(value, holder):
            size = len(getattr(value, "__dict__", ())) + 1
            if self._has_room(size):
                return self._visit_object(path, value)
        if holder is FunctionType:  # it may yet be reached as a part of something
            self._seen[-id(value)] = self._seen.pop(id(value))
        return kind, id(value)

    def _visit_tensor(self, path: str, tensor: Tensor) -> object:
        if is_lazy(tensor) or tensor.layout != torch.strided:
            return id(tensor)
        self.tensors.append(tensor)
        for name in TENSOR_HOOKS if tensor.requires_grad else ():
            self._objects.append(tensor)
            self._attributes.append(name)
            if (hooks := getattr(tensor, name)) is not None:
                self._add_entries(f"{path}.{name}[{{}}]", hooks, hooks, Tensor)
        return id(tensor), tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.requires_grad

    def _visit_function(self, path: str, function: Any, holder: type) -> object:
        """Plain objects that a function closes over are not entered: often they own the step."""
        if isinstance(function, partial):
            self._add_attributes(path, function, ["func", "args", "keywords"], holder)
            return partial
        if isinstance(function, MethodType):
            self._queue.append((f"{path}.__self__", function.__self__, FunctionType))
            return function.__func__
        self._add_attributes(path, function, ["__defaults__", "__kwdefaults__"], FunctionType)
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            if cell != CellType():  # an empty one cannot be read
                self._add_attributes(f"{path}.{name}", cell, ["cell_contents"], FunctionType)
        return function.__code__, id(function.__globals__)

    def _visit_container(self, path: str, container: Any, holder: type) -> object:
        if isinstance(container, list | deque):
            self._logs[path] = list(map(id, container)) if len(container) <= MOST_ENTRIES else []
        if not self._has_room(len(container)):
            return type(container), id(container)
        if isinstance(container, dict):
            self._add_entries(f"{path}[{{}}]", container, container, holder)
            return type(container), tuple(map(_label, container))
        if not isinstance(container, tuple | frozenset):
            self._sized.append(container)
            self._sequences.append(container)
        self._queue += [(f"{path}[{i}]", entry, holder) for i, entry in enumerate(container)]
        return type(container), len(container)

    def _visit_object(self, path: str, value: Any) -> object:
        kind, attributes = type(value), getattr(value, "__dict__", {})
        if isinstance(value, Optimizer):
            self.optimizers[path] = value
        self._add_entries(f"{path}.{{}}", attributes, watched_names(value), kind)
        self._add_attributes(path, value, watched_slots(value), kind)
        for name in REGISTRIES if isinstance(value, nn.Module) else ():
            registry = attributes[name]
            where = f"{path}.{name}[{{}}]" if "hook" in name else f"{path}.{{}}"
            self._add_entries(where, registry, registry, kind)
            if registry:
                self._dicts.append(attributes)
                self._keys.append(name)
        return kind

    def _add_entries(self, where: str, owner: dict, keys: Iterable[Any], holder: type) -> None:
        self._sized.append(owner)
        start, _, end = where.rpartition("{}")
        for key in keys:
            if (path := f"{start}{_label(key)}{end}") not in self._ignored:
                self._dicts.append(owner)
                self._keys.append(key)
            self._queue.append((path, owner[key], holder))

    def _add_attributes(self, path: str, owner: object, names: list[str], holder: type) -> None:
        self._objects += [owner] * len(names)
        self._attributes += names
        self._queue += [(f"{path}.{name}", getattr(owner, name), holder) for name in names]

    def _has_room(self, entries: int) -> bool:
        fits = entries <= min(MOST_ENTRIES, self._room)
        self._room -= entries * fits
        return fits


def _is_constant(value: object) -> bool:
    if type(value) in (tuple, torch.Size):
        return len(value) <= MOST_ENTRIES and all(map(_is_constant, value))  # type: ignore
    return isinstance(value, SCALARS)


def _equal_constants(one: object, other: object) -> bool:
    return _is_constant(one) and _is_constant(other) and _constant(one) == _constant(other)


def _constant(value: Any) -> object:
    """Tells 1 from 1.0 and True, and takes one NaN for another."""
    if type(value) is tuple:
        return tuple(map(_constant, value))
    return type(value), repr(value) if isinstance(value, float | np.generic) else value


def _label(key: object) -> str:
    if isinstance(key, str):
        return key
    return repr(key) if _is_constant(key) else f"<{type(key).__name__} {id(key):#x}>"
