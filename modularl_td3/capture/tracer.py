"""Runs a step, and lists each ATen operation that it is made of.

`make_fx` does that too, but takes ten times as long, as it builds a fake tensor for each result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from modularl_td3.capture.recorder import Recorder, as_if_compiling
from modularl_td3.internals import pytorch

aten = torch.ops.aten


class Source(NamedTuple):
    """Where a tensor comes from: an "argument", a "constant" or an operation's "result"."""

    kind: str
    number: int
    path: tuple[int, ...] = ()  # among several results


class Tracer:
    """The step's work is done for real, and `recorder` can undo it."""

    def __init__(self, arguments: list[Tensor]) -> None:
        self.recorder = Recorder()
        self.arguments = [_fresh(tensor) for tensor in arguments]
        self.operations: list[tuple[Any, list, dict[str, Any]]] = []
        self.results: list[Source] = []
        self.constants: list[Any] = []  # the tensors and generators from outside
        self.scalars: set[int] = set()  # the operations that make a number a tensor
        self._numbers: dict[Any, int] = {}  # of the constants, by what tells them apart
        self._sources = WeakIdKeyDictionary()  # of each tensor, with its memory at that time
        self._made: WeakKeyDictionary[UntypedStorage, tuple[Source, tuple]] = WeakKeyDictionary()
        self._changed: WeakSet[UntypedStorage] = WeakSet()
        self._from_arguments = WeakSet(_storages(self.arguments))
        for number, tensor in enumerate(self.arguments):
            self._remember(tensor, Source("argument", number), set())

    def run(self, step: Callable[..., list[Tensor]]) -> list[Tensor]:
        with as_if_compiling(), self.recorder.watching(), pytorch.intercept(self._run):
            # Copies, because a result may be a view of an argument or of state.
            results = [_fresh(result) for result in step(*self.arguments)]
        self.results = self._refer(results)
        for storage in _storages(results):
            self._made.pop(storage, None)
        return results

    def description(self) -> str:
        """Equal for two runs that do the same to the same memory."""
        shapes = [_view(tensor) for tensor in self.arguments]
        return repr((self.operations, self.results, shapes, list(self._numbers)))

    def keeps_data(self) -> bool:
        """Whether something that it computed from its arguments has outlived the step."""
        return any(storage in self._from_arguments for storage in self._made)

    def kept(self) -> dict[Source, Tensor]:
        """The results that have outlived the step as they were made."""
        return {
            source: torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *place)
            for storage, (source, (*place, dtype)) in self._made.items()
            if storage not in self._changed
        }

    def _run(self, operation: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if operation.namespace in ("profiler", "prim"):
            return operation(*args, **kwargs)
        if composite := pytorch.composite(operation):  # in inference mode they come this far
            with pytorch.intercept(self._run):
                return composite(*args, **kwargs)
        inputs = _storages([args, kwargs])
        if operation is aten.lift_fresh.default:  # of `torch.tensor`, which each run must copy
            self._note_literal(args[0])
            result = operation(*args, **kwargs)
            self._remember(result, Source("result", len(self.operations) - 1), set())
            return result

        named = {name: self._refer(value) for name, value in kwargs.items()}
        self.operations.append((operation, self._refer(args), named))
        given = pytorch.arguments(operation, args, kwargs)
        result = self.recorder.run(operation, args, kwargs, given)
        self._remember(result, Source("result", len(self.operations) - 1), inputs)

        changed = _storages(pytorch.written(operation, given))
        self._changed |= changed
        if any(storage in self._made and not storage.resizable() for storage in changed):
            self.recorder.note("it writes to a NumPy array (make its tensor beforehand)")
        name = pytorch.name(operation)
        reads_values = not (name.endswith("_like") or name.startswith("new_"))
        if reads_values and not self._from_arguments.isdisjoint(inputs):
            self._from_arguments |= _storages(result) | changed
        return result

    def _note_literal(self, tensor: Tensor) -> None:
        if tensor.ndim or not tensor.is_cpu:
            literal = self._constant(tensor.clone(), (_view(tensor), repr(tensor.tolist())))
            self.operations.append((aten.lift_fresh_copy.default, [literal], {}))
            return
        # In `x[:, 0] = 0`, PyTorch makes the 0 a CPU tensor wherever x is.
        self.scalars.add(len(self.operations))
        with pytorch.unintercepted():
            number = tensor.item()
        options = {"dtype": tensor.dtype, "device": tensor.device}
        self.operations.append((aten.full.default, [[], number], options))

    def _refer(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._refer(item) for item in value]
        if isinstance(value, torch.Generator):
            return self._constant(value, id(value))
        if not isinstance(value, Tensor):
            return value
        source, memory = self._sources.get(value, (None, None))
        if memory == (storages := _storages(value)):
            return source
        if any(storage in self._made for storage in storages):
            self.recorder.note("a result is passed on behind PyTorch's back, as by `.data =`")
        place = (pytorch.storage_id(value), _view(value)) if storages else id(value)
        return self._constant(value.detach() if storages else value, place)

    def _constant(self, value: Any, identity: Any) -> Source:
        number = self._numbers.setdefault(identity, len(self.constants))
        if number == len(self.constants):
            self.constants.append(value)
        return Source("constant", number)

    def _remember(self, result: Any, source: Source, inputs: set[UntypedStorage]) -> None:
        if isinstance(result, Tensor):
            self._sources[result] = source, (storages := _storages(result))
            for storage in storages - inputs if source.kind == "result" else ():
                self._made[storage] = source, _view(result)
        elif isinstance(result, list | tuple):
            for position, item in enumerate(result):
                self._remember(item, source._replace(path=(*source.path, position)), inputs)


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _view(tensor: Tensor) -> tuple:
    return tensor.storage_offset(), tensor.size(), tensor.stride(), tensor.dtype


def _storages(value: Any) -> set[UntypedStorage]:
    return {t.untyped_storage() for t in pytorch.tensors(value) if t.layout == torch.strided}
