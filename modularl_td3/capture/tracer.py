"""Writes each ATen operation that runs into a graph.

`make_fx` does that too, but takes ten times as long, as it builds a fake tensor for each result.
"""

from contextlib import AbstractContextManager
from operator import getitem
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from modularl_td3.capture.faults import Obstacle
from modularl_td3.internals import pytorch

aten = torch.ops.aten


class Tracer:
    def __init__(self, arguments: list[Tensor]) -> None:
        self.graph = fx.Graph()
        self.constants: dict[str, Any] = {}  # the tensors and generators from outside, by name
        self._names: dict[Any, str] = {}
        self._nodes = WeakIdKeyDictionary()  # each tensor's node, and its memory at that time
        self._own: WeakSet[torch.UntypedStorage] = WeakSet()  # the memory that the graph makes
        self._copied: WeakSet[torch.UntypedStorage] = WeakSet()  # from NumPy's memory
        for position, tensor in enumerate(arguments):
            self._remember(tensor, self.graph.placeholder(f"argument_{position}"))

    def watching(self) -> AbstractContextManager:
        return pytorch.intercept(self._run)

    def finish(self, results: list[Tensor]) -> None:
        self.graph.output(tuple(self._argument(results)))

    def _run(self, operation: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if operation.namespace == "profiler":
            return operation(*args, **kwargs)
        if composite := pytorch.composite(operation):  # in inference mode they come this far
            with self.watching():
                return composite(*args, **kwargs)
        if torch.Tag.data_dependent_output in operation.tags:
            raise Obstacle(f"{operation} reads a tensor's values")
        if operation is aten.lift_fresh.default:  # of `torch.tensor`, which each run must copy
            operation = aten.lift_fresh_copy.default
        changed = pytorch.written(operation, pytorch.arguments(operation, args, kwargs))
        if not self._copied.isdisjoint(_storages(changed)):
            raise Obstacle("it writes to a NumPy array (make its tensor beforehand)")

        named = {name: self._argument(value) for name, value in kwargs.items()}
        node = self.graph.call_function(operation, tuple(self._argument(args)), named)
        result = operation(*args, **kwargs)
        if operation is aten.lift_fresh_copy.default and not args[0].untyped_storage().resizable():
            self._copied |= _storages(result)
        self._remember(result, node)
        self._own |= _storages(result) - _storages([args, kwargs])
        return result

    def _argument(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._argument(item) for item in value]
        if isinstance(value, Tensor):
            node, memory = self._nodes.get(value, (None, None))
            if memory == _storages(value):
                return node
            if not self._own.isdisjoint(_storages(value)):
                raise Obstacle("a result is passed on behind PyTorch's back, as by `.data =`")
        elif not isinstance(value, torch.Generator):
            return value
        name = self._names.setdefault(id(value), f"constant_{len(self._names)}")
        self.constants[name] = value
        return self.graph.create_node("get_attr", name)

    def _remember(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[result] = node, _storages(result)
        elif isinstance(result, list | tuple):
            for position, item in enumerate(result):
                self._remember(item, self.graph.call_function(getitem, (node, position)))


def _storages(value: Any) -> set[torch.UntypedStorage]:
    return {t.untyped_storage() for t in pytorch.tensors(value) if t.layout == torch.strided}
