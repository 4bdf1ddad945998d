"""What a graph becomes on the CPU: loops, matrix multiplications and calls, on views of buffers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch


@dataclass(eq=False)
class Buffer:
    """A block of memory. Without a `storage`, it lives in the program's own arena."""

    nbytes: int
    storage: torch.UntypedStorage | None = None
    exposed: bool = False  # an argument or a result

    @property
    def temporary(self) -> bool:
        return self.storage is None and not self.exposed


class View(NamedTuple):
    """The element at `offset + index · strides + shift`. Without a buffer, that number itself."""

    buffer: Buffer | None
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    shift: Any = None  # an Expression, in gathers and scatters

    @property
    def distinct(self) -> int:
        """How many elements there are, without the repeats of broadcasting."""
        return math.prod(n for n, stride in zip(self.shape, self.strides, strict=True) if stride)


class Formula(NamedTuple):
    """C++ for one element, with `{0}`, `{1}`, ... in place of the operands."""

    template: str
    dtype: torch.dtype
    operands: tuple[Any, ...] = ()  # Expressions


Expression = View | Formula


class Store(NamedTuple):
    target: View
    value: Expression


@dataclass(eq=False)
class LoopNest:
    """Does its stores for each index of `shape`, which is also the shape of all its views.

    A reduction combines the values of its first store along which the target has no stride. If it
    has a second store, that gets the total so far at each index instead.
    """

    shape: tuple[int, ...]
    stores: list[Store]
    reduction: str | None = None
    fault: str | None = None  # the message of an IndexError to raise if the result is true

    def reads(self) -> list[View]:
        found = [view for store in self.stores for view in views(store.value)]
        return found + [view for target, _ in self.stores for view in views(target.shift)]

    def writes(self) -> list[View]:
        return [store.target for store in self.stores]

    @property
    def elementwise(self) -> bool:
        """Whether each index has elements of its own to write."""
        size = math.prod(self.shape)
        return self.reduction is None and all(t.distinct == size for t, _ in self.stores)

    def with_views(self, shape: tuple[int, ...], change: Callable[[View], View]) -> "LoopNest":
        stores = [Store(substitute(t, change), substitute(v, change)) for t, v in self.stores]
        return replace(self, shape=shape, stores=stores)


@dataclass(eq=False)
class Matmul:
    """`out = left @ right + bias` on stacks of float32 matrices, and then perhaps a ReLU."""

    out: View
    left: View
    right: View
    bias: View | None = None
    relu: bool = False
    gate: View | None = None  # where this is not positive, `out` is 0, as in a ReLU's gradient
    row_dims: int = 0  # unless 0, `left` is [stack, *rows, *inner], as the windows of an image are

    def reads(self) -> list[View]:
        return [view for view in (self.left, self.right, self.bias, self.gate) if view is not None]

    def writes(self) -> list[View]:
        return [self.out]


@dataclass(eq=False)
class TorchCall:
    """An operation that is left to PyTorch. Its arguments hold views in place of tensors."""

    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    inputs: list[View]
    changed: list[View]
    results: dict[int, View] = field(default_factory=dict)  # by place among those it returns
    fills_new_buffer: bool = False  # and touches no other

    def reads(self) -> list[View]:
        return self.inputs

    def writes(self) -> list[View]:
        return [*self.changed, *self.results.values()]


Step = LoopNest | Matmul | TorchCall


def views(expression: Expression | None) -> Iterator[View]:
    if isinstance(expression, Formula):
        for operand in expression.operands:
            yield from views(operand)
    elif expression is not None:
        yield expression
        if expression.shift is not None:
            yield from views(expression.shift)


def substitute(expression: Expression, change: Callable[[View], Any]) -> Any:
    if isinstance(expression, Formula):
        operands = tuple([substitute(operand, change) for operand in expression.operands])
        return Formula(expression.template, expression.dtype, operands)
    if expression.shift is not None:
        expression = expression._replace(shift=substitute(expression.shift, change))
    return change(expression)


def operations(expression: Expression | None) -> int:
    if isinstance(expression, Formula):
        return sum(map(operations, expression.operands)) + bool(expression.operands)
    return 0 if expression is None or expression.shift is None else 1 + operations(expression.shift)


def buffers(accessed: list[View]) -> list[Buffer]:
    return list({view.buffer: None for view in accessed if view.buffer is not None})
