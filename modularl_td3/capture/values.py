"""A step takes and returns tensors or flat dicts of them. A graph knows only lists."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor

from modularl_td3.capture.program import Program, Run

Value = Tensor | dict[Any, Tensor]


def signature(value: Value) -> tuple:
    if isinstance(value, Tensor):
        return (value.shape, value.dtype, value.device)
    return tuple([(key, t.shape, t.dtype, t.device) for key, t in value.items()])


def flatten(values: Iterable[Value | None]) -> list[Tensor]:
    tensors: list[Tensor] = []
    for value in values:
        if isinstance(value, dict):
            tensors += value.values()
        elif value is not None:
            tensors.append(value)
    return tensors


def unflatten(like: Iterable[Any], tensors: Iterable[Tensor]) -> list[Any]:
    rest = iter(tensors)
    return [{key: next(rest) for key in v} if isinstance(v, dict) else next(rest) for v in like]


class Structured:
    """A program that takes and returns what the step does. `result` has the result's keys."""

    def __init__(
        self, program: Program, used: list[int], arguments: tuple[Value, ...], result: Any
    ) -> None:
        places = [
            (position, key)
            for position, value in enumerate(arguments)
            for key in (value if isinstance(value, dict) else [None])
        ]
        self._places = [places[index] for index in used]
        self._keys = list(result) if isinstance(result, dict) else None
        self.run, self.repeat = (partial(self._call, function) for function in program)

    def _call(self, function: Run, arguments: tuple) -> Any:
        results = function(
            [arguments[n] if key is None else arguments[n][key] for n, key in self._places]
        )
        if self._keys is not None:
            return dict(zip(self._keys, results, strict=True))
        return results[0] if results else None
