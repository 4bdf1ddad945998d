"""Notices when modules no longer hold what a graph of them has baked in."""

from collections.abc import Iterable, Iterator
from enum import Enum
from operator import attrgetter, is_
from types import NoneType
from typing import Any

from torch import Tensor, nn

SCALARS = (bool, int, float, str, Enum, NoneType)
REGISTRIES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


class Guard:
    """The tensors, submodules, hooks and scalar attributes of some modules at one moment."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._registries: list[dict] = []
        slots = list(self._walk(modules, seen=set()))
        self._owners = [owner for owner, _ in slots]
        self._names = [name for _, name in slots]
        self._values = [owner[name] for owner, name in slots]
        self.tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._layout = self._current_layout()

        self.tensor_key = frozenset(map(id, self.tensors))
        contents = frozenset(
            (id(owner), name, value if isinstance(value, SCALARS) else id(value))
            for owner, name, value in zip(self._owners, self._names, self._values, strict=True)
        )
        addresses = frozenset((id(t), t.data_ptr(), t.requires_grad) for t in self.tensors)
        # Equal for two guards when one graph serves both. The ids last, as we hold the objects.
        self.key = (contents, addresses)

    def holds(self) -> bool:
        """A check quick enough for every call. After False, compare `key` with a new guard's."""
        current = map(dict.get, self._owners, self._names)
        return all(map(is_, current, self._values)) and self._current_layout() == self._layout

    def restore(self) -> None:
        for owner, name, value in zip(self._owners, self._names, self._values, strict=True):
            owner[name] = value

    def _current_layout(self) -> list[int]:
        return [
            sum(map(len, self._registries)),
            *map(Tensor.data_ptr, self.tensors),
            *map(attrgetter("requires_grad"), self.tensors),
        ]

    def _walk(self, candidates: Iterable[Any], seen: set[int]) -> Iterator[tuple[dict, Any]]:
        for module in candidates:
            if not isinstance(module, nn.Module) or id(module) in seen:
                continue
            seen.add(id(module))
            attributes = vars(module)
            self._registries.append(attributes)
            for name, value in attributes.items():
                if isinstance(value, (*SCALARS, Tensor, nn.Module)):
                    yield attributes, name
                # TorchRL's losses keep their networks out of the registries.
                yield from self._walk(value if type(value) in (list, tuple) else [value], seen)
            for registry in (attributes[name] for name in REGISTRIES):
                self._registries.append(registry)
                yield from ((registry, name) for name in registry)
                yield from self._walk(registry.values(), seen)
