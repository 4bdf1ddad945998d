"""Follows names from object to object, and notes each value as it was first found."""

import array
import builtins
import ctypes
import gc
import io
import pickle
import random
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
from tensordict import TensorDictBase, TensorDictParams
from torch import Tensor, nn

from modularl_td3.capture.guard import SCALARS, Read, attribute, entries, requires_grad
from modularl_td3.internals.pytorch import MODULE_STATE, SUBMODULES, TENSOR_HOOKS, WEIGHT_CACHES
from modularl_td3.internals.tensordict import CONTENTS

ANY_NAME = "*"  # among names: the code computes some
OWN_CODE = "!"  # among names: they are from a user's code, which may add attributes to anything
GUESSED = "?"  # among names: only that has led here, so the object may well be unread
# Checking more than this before each call would cost as much as running eagerly.
MOST_ENTRIES, MOST_BYTES = 10_000, 2**20

FRAMEWORKS = ("torch.", "tensordict.", "modularl_td3.capture.", "modularl_td3.internals.pytorch.")
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
ARRAYS: tuple[Any, ...] = (np.ndarray, bytearray, array.array, ctypes.Array, ctypes.c_int.__base__)
REGISTRIES = {name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)}
BUILT_IN_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE

Parts = Iterable[Any]


class Reads:
    """`_way_into` picks the method that notes an object, and returns its parts to follow."""

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}  # held, so that no other gets one's id
        self._reads: dict[int, dict[tuple, Read]] = defaultdict(dict)  # by their object's id
        self._parts: dict[int, set[int]] = defaultdict(set)
        self._followed: set[tuple[int, frozenset[str]]] = set()
        self._first_attributes: dict[int, dict[str, Any]] = {}
        self._keys: dict[int, Any] = {}  # a live view of each dict's
        self._labels: dict[int, str] = {}

    def follow(self, value: Any, names: frozenset[str]) -> None:
        """Note the attributes among `names`, and all entries, of `value` and of what they hold."""
        waiting = [value]
        while waiting:
            value = waiting.pop()
            look_into = _way_into(type(value))  # type: ignore[arg-type]
            if look_into is not None and (id(value), names) not in self._followed:
                self._followed.add((id(value), names))
                self._objects[id(value)] = value
                parts = list(look_into(self, value, names))
                self._parts[id(value)].update(map(id, parts))
                waiting += parts

    def has_met(self, value: Any) -> bool:
        return id(value) in self._objects and _way_into(type(value)) is Reads._instance  # type: ignore[arg-type]

    def globals(self, scope: dict[str, Any], names: Iterable[str]) -> Parts:
        """Note some of a Python module's globals, and return them."""
        self._objects[id(scope)] = scope
        label = scope.get("__name__", "")
        found = [scope[name] for name in names if name in scope]
        for name in names:
            is_set = name in scope and not _is_fixed(scope[name], label)
            if is_set or not (name in scope or hasattr(builtins, name)):
                self._note(scope, f"{label}.{name}", dict.get, scope, name)
        self._parts[id(scope)].update(map(id, found))
        return found

    def of_objects_older_than(self, young: list[Any]) -> list[Read]:
        """`gc` does not track arrays and the like, so those count if their holder does."""
        made = set(map(id, young))
        old = [key for key, one in self._objects.items() if key not in made and gc.is_tracked(one)]
        reached = set(old)
        for key in old:  # which grows meanwhile
            old += (new := self._parts[key] - reached)
            reached |= new
        return [read for key in old for read in self._reads[key].values()]

    def _note(self, owner: Any, label: str, look: Callable, *where: Any, now: Any = None) -> Any:
        """Return what `look(*where)` first gave. `now`, if given, is a list of that value."""
        reads, key = self._reads[id(owner)], (look, id(where[0]), *where[1:])
        if key not in reads:
            reads[key] = Read(label, look, where, look(*where) if now is None else now[0])
            self._labels.setdefault(id(reads[key].value), label)
        return reads[key].value

    def _measure(self, value: Any, look: Callable[[Any], Any]) -> Any:
        return self._note(value, self._labels.get(id(value), type(value).__name__), look, value)

    def _container(self, container: Any, names: frozenset[str]) -> Parts:
        label = self._labels.get(id(container), "a container")
        if self._measure(container, len) <= MOST_ENTRIES:
            yield from self._note(
                container, label, entries, container, now=[(*entries(container),)]
            )
            if isinstance(container, dict) and label.rpartition(".")[2] not in REGISTRIES:
                keys = self._keys.setdefault(id(container), dict.keys(container))
                self._note(container, label, entries, keys, now=[(*keys,)])
        elif GUESSED not in names:
            self._measure(container, too_large)
        if type(container).__flags__ & BUILT_IN_TYPE == 0:
            yield from self._instance(container, names)

    def _tuple(self, items: Any, names: frozenset[str]) -> Parts:
        return items if len(items) <= MOST_ENTRIES else ()

    def _opaque(self, value: Any, names: frozenset[str]) -> Parts:
        """What holds its state in C is compared as a whole."""
        look: Callable[[Any], Any] = position
        if isinstance(value, GENERATORS):
            look = random_state
        elif isinstance(value, ARRAYS):
            size = value.nbytes if isinstance(value, np.ndarray) else memoryview(value).nbytes
            look = _bytes if size <= MOST_BYTES else too_large
        if not (GUESSED in names and look in (position, too_large)):
            self._measure(value, look)
        return ()

    def _tensor(self, tensor: Tensor, names: frozenset[str]) -> Parts:
        if not self._reads[id(tensor)]:
            with suppress(RuntimeError, ValueError):  # it is lazy, sparse or inside vmap
                self._measure(tensor, Tensor.data_ptr)
            self._measure(tensor, requires_grad)
        label = self._labels.get(id(tensor), "a tensor")
        if tensor.requires_grad and tensor.is_leaf:
            for name in (*TENSOR_HOOKS, *names & {"grad"}):
                yield self._note(tensor, f"{label}.{name}", attribute, tensor, name)
        if not names.isdisjoint(vars(tensor)) or (
            OWN_CODE in names and type(tensor) is nn.Parameter
        ):
            yield from self._instance(tensor, names)

    def _tensordict(self, tensordict: TensorDictBase, names: frozenset[str]) -> Parts:
        return self._attributes(tensordict, CONTENTS)

    def _parameters(self, params: TensorDictParams, names: frozenset[str]) -> Parts:
        return self._attributes(params, MODULE_STATE)  # which mirror its entries

    def _layer(self, layer: nn.Module, names: frozenset[str]) -> Parts:
        # All layers are noted before a pass swaps other weights in.
        if id(layer) not in self._first_attributes:
            for part in (parts := self._attributes(layer, MODULE_STATE)):
                self.follow(part, frozenset())
            self._parts[id(layer)].update(map(id, parts))
        yield from self._instance(layer, names - MODULE_STATE)
        if ANY_NAME in names or hasattr(type(layer), "__iter__"):
            yield from vars(layer).get(SUBMODULES, {}).values()

    def _instance(self, value: Any, names: frozenset[str]) -> Parts:
        kind: Any = type(value)
        parts = [*self._attributes(value, names), kind]
        if id(value) in self._first_attributes:  # a new attribute may be one that was looked for
            count = len(self._first_attributes[id(value)])
            self._note(value, f"the attributes of {kind.__name__}", len, vars(value), now=[count])
        for name in _slots(kind) if ANY_NAME in names else _slots(kind) & names:
            parts.append(self._note(value, f"{kind.__name__}.{name}", attribute, value, name))
        return parts

    def _attributes(self, value: Any, names: frozenset[str]) -> list[Any]:
        own = getattr(value, "__dict__", None)
        if type(own) is not dict:
            return []
        # Code that replaces an attribute for a while need not spell out its name.
        first = self._first_attributes.get(id(value))
        if first is None:
            first = self._first_attributes[id(value)] = own.copy()
        found = first.keys() - MODULE_STATE if ANY_NAME in names else names & first.keys()
        for name in found.difference(WEIGHT_CACHES):
            label = f"{type(value).__name__}.{name}"
            if name in REGISTRIES and not first[name]:  # a module's empty dict: only its size
                self._labels[id(first[name])] = label
            else:
                self._note(value, label, dict.get, own, name, now=[first[name]])
        for name in found - names:  # one step only, or `getattr` would lead to every object
            self.follow(first[name], names - {ANY_NAME} | {GUESSED})
            self._parts[id(value)].add(id(first[name]))
        return [first[name] for name in (found & names).difference(WEIGHT_CACHES)]

    def _class(self, kind: type, names: frozenset[str]) -> Parts:
        for base in kind.__mro__:
            if not (base.__flags__ & BUILT_IN_TYPE or is_framework(base.__module__)):
                if not is_library(base.__module__):
                    self._note(kind, f"the attributes of {base.__name__}", _count_attributes, base)
                for name in list(vars(base)) if ANY_NAME in names else names & vars(base).keys():
                    yield (value := vars(base)[name])
                    is_plain = attribute(kind, name) is attribute(kind, name)  # no class method
                    if is_plain and (
                        issubclass(base, nn.Module) or not _is_fixed(value, base.__module__)
                    ):
                        self._note(kind, f"{kind.__name__}.{name}", attribute, kind, name)

    def _python_module(self, module: ModuleType, names: frozenset[str]) -> Parts:
        scope = vars(module)
        if is_framework(module.__name__):
            return ()
        if OWN_CODE in names and not is_library(module.__name__):
            self._note(module, f"the names in {module.__name__}", _count_attributes, module)
        numbers = (
            [name for name, one in scope.items() if isinstance(one, SCALARS)]
            if ANY_NAME in names
            else []
        )
        return self.globals(scope, names.union(numbers) & scope.keys())

    def _function(self, function: FunctionType, names: frozenset[str]) -> Parts:
        yield from function.__defaults__ or ()
        if not (is_library(module := function.__module__ or "") or is_framework(module)):
            self._note(function, function.__name__, attribute, function, "__code__")
            yield from self._instance(function, names)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):  # noqa: B905
            with suppress(ValueError):  # it is empty
                yield self._note(function, name, attribute, cell, "cell_contents")

    def _method(self, method: Any, names: frozenset[str]) -> Parts:
        return [method.__self__, getattr(method, "__func__", None)]

    def _reference(self, reference: weakref.ref, names: frozenset[str]) -> Parts:
        return [reference()]

    def _variable(self, variable: ContextVar, names: frozenset[str]) -> Parts:
        return [self._note(variable, variable.name, ContextVar.get, variable, None)]

    def _built_in(self, value: Any, names: frozenset[str]) -> Parts:
        """Such as a `partial`, which holds its function and arguments without naming them."""
        own = getattr(value, "__dict__", None)
        parts = [part for part in gc.get_referents(value) if part is not own]
        wraps = callable(value) or isinstance(value, property | classmethod | MappingProxyType)
        return [*self._instance(value, names), *(parts if wraps else ())]


@cache
def _way_into(kind: Any) -> Callable[[Reads, Any, frozenset[str]], Parts] | None:
    ways: list[tuple[Any, Any]] = [
        (SCALARS, None),
        (io.IOBase, None),  # `Watch` sees the calls that read or write one
        (Tensor, Reads._tensor),
        (TensorDictParams, Reads._parameters),
        (TensorDictBase, Reads._tensordict),
        (nn.Module, Reads._layer),
        ((dict, list, deque, set), Reads._container),
        ((tuple, frozenset), Reads._tuple),
        ((*ARRAYS, *GENERATORS), Reads._opaque),
        (type, Reads._class),
        (ModuleType, Reads._python_module),
        (FunctionType, Reads._function),
        ((MethodType, BuiltinFunctionType), Reads._method),
        (weakref.ref, Reads._reference),
        (ContextVar, Reads._variable),
    ]
    if kind.__flags__ & BUILT_IN_TYPE:
        ways += [(Iterator, Reads._opaque), (object, Reads._built_in)]
    return next((way for kinds, way in ways if issubclass(kind, kinds)), Reads._instance)


@cache
def is_framework(module: str) -> bool:
    return f"{module}.".startswith(FRAMEWORKS)


@cache
def is_library(module: str) -> bool:
    """Whether it is one of those whose ways we know."""
    return module.partition(".")[0] in {"modularl_td3", "torchrl", *sys.stdlib_module_names}


def _is_fixed(value: Any, module: str) -> bool:
    """Checking a library's code on each call would take long. It is left to the audit."""
    return is_library(module) and (callable(value) or isinstance(value, ModuleType | property))


@cache
def _slots(kind: Any) -> frozenset[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    slots = (name for name, member in members if isinstance(member, MemberDescriptorType))
    return frozenset(name for name in slots if not name.startswith("__"))


def _count_attributes(holder: Any) -> int:
    return len(vars(holder))


def _bytes(values: Any) -> bytes:
    return values.tobytes() if isinstance(values, np.ndarray) else bytes(values)


def random_state(generator: Any) -> object:
    if isinstance(generator, random.SystemRandom):
        return object()
    if isinstance(generator, random.Random):  # which may be half built
        return super(random.Random, generator).getstate()
    return pickle.dumps(generator)


# These two cannot be compared, so each look finds a change.
def position(iterator: Any) -> object:
    return object()


def too_large(container: Any) -> object:
    return object()
