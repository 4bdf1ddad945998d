"""A step takes and returns tensors or flat dicts of them. A graph knows only lists of tensors."""

from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

from torch import Tensor

from modularl_td3.capture.guard import surroundings
from modularl_td3.capture.program import Program, Run

Value = Tensor | dict[Any, Tensor] | Hashable  # a graph serves one value of the last kind
Values = tuple[Value, ...]


def signature(values: Values) -> tuple:
    return (surroundings(), *map(_signature, values))


def _signature(value: Value) -> Any:
    if isinstance(value, dict):
        return [(key, t.shape, t.dtype, t.device) for key, t in value.items()]
    return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else value


def places(values: Iterable[Value]) -> list[tuple[int, Any]]:
    """Return each tensor's position, and its key there or None."""
    return [
        (position, key)
        for position, value in enumerate(values)
        for key in (value if isinstance(value, dict) else [None] * isinstance(value, Tensor))
    ]


def flatten(values: Any, where: list[tuple[int, Any]] | None = None) -> list[Tensor]:
    where = places(values) if where is None else where
    return [values[n] if key is None else values[n][key] for n, key in where]


def unflatten(like: Any, tensors: Iterable[Tensor]) -> list[Any]:
    values = [dict(value) if isinstance(value, dict) else value for value in like]
    for (n, key), tensor in zip(places(like), tensors, strict=True):
        (values if key is None else values[n])[n if key is None else key] = tensor
    return values


class Structured:
    """A program that takes and returns what the step does."""

    def __init__(self, program: Program, used: list[int], arguments: Values, result: Value) -> None:
        everywhere = places(arguments)
        self._places = [everywhere[index] for index in used]
        self._keys = list(result) if isinstance(result, dict) else None
        self.run, self.repeat = (partial(self._call, function) for function in program)

    def _call(self, function: Run, arguments: Values) -> Any:
        results = function(flatten(arguments, self._places) if self._places else [])
        if self._keys is not None:
            return dict(zip(self._keys, results, strict=True))
        return results[0] if results else None
