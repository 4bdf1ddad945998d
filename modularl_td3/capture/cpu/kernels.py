"""Writes a loop as a C++ function that does the tasks from `begin` to `end`.

Addresses are arguments, so that loops which differ in nothing else share one function. A task
gives the same bits whichever thread does it.
"""

import math
from collections.abc import Container
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from modularl_td3.capture.cpu.formulas import C_TYPES, REDUCTIONS, identity
from modularl_td3.capture.cpu.steps import Buffer, Expression, Formula, LoopNest, View, buffers

STRIP = 64  # elements: a whole number of vectors of any type
LANES = 16  # floats in the widest vector
SHORTEST_VECTOR = 8
LONGEST_FLOAT_SUM = 4096  # longer sums are kept in double precision
SIMD, UNROLL = "#pragma omp simd", "#pragma GCC unroll 4"


@dataclass
class Kernel:
    body: str
    addresses: list[View]  # the function gets the address of the first element of each
    tasks: int
    grain: int  # threads divide the tasks at multiples of this
    work: int  # roughly, in operations on one element


def write_kernel(loop: LoopNest, read_elsewhere: Container[Buffer]) -> Kernel:
    """Stores to temporary buffers are left out unless another step reads them."""
    dims = range(len(loop.shape))
    vector = dims[-1] if dims else None
    if dims and loop.shape[-1] < SHORTEST_VECTOR:
        vector = max(reversed(dims), key=lambda dim: loop.shape[dim])
    body = _Body(vector)
    if loop.reduction and len(loop.stores) > 1:
        lines, tasks, grain = _running_sum(loop, body)
    elif loop.reduction:
        lines, tasks, grain = _reduction(loop, body)
    else:
        lines, tasks, grain = _elementwise(loop, body, read_elsewhere)
    pointers = [
        f"auto* p{n} = ({_stored_type(dtype)}*)arguments[{n}];"
        for n, (_, dtype, _) in enumerate(body.pointers)
    ]
    addresses = [View(buffer, dtype, (), (), offset) for buffer, dtype, offset in body.pointers]
    work = math.prod(loop.shape) * (len(body.inner) + 1)
    return Kernel("\n".join(pointers + lines), addresses, tasks, grain, work)


class _Body:
    """The statements for one index. Those that are the same along the vector come before it."""

    def __init__(self, vector: int | None) -> None:
        self.vector = vector
        self.pointers: dict[tuple, str] = {}
        self.outer: list[str] = []
        self.inner: list[str] = []
        self.stored: dict[View, str] = {}
        self.loaded: set[Buffer | None] = set()
        self._names: dict[tuple[str, torch.dtype], str] = {}
        self._varying: set[str] = set()

    def value(self, expression: Expression) -> str:
        if isinstance(expression, Formula):
            operands = [self.value(operand) for operand in expression.operands]
            varies = not self._varying.isdisjoint(operands)
            return self._define(expression.template.format(*operands), expression.dtype, varies)
        if expression in self.stored:
            return self.stored[expression]
        self.loaded.add(expression.buffer)
        varies = self.vector is not None and expression.strides[self.vector] != 0
        if expression.shift is not None:
            varies |= self.value(expression.shift) in self._varying
        return self._define(self.element(expression), expression.dtype, varies)

    def element(self, view: View) -> str:
        terms = [f"i{dim} * {stride}" for dim, stride in enumerate(view.strides) if stride]
        if view.shift is not None:
            terms.append(self.value(view.shift))
        if view.buffer is None:
            return " + ".join([*terms, str(view.offset)])
        key = (view.buffer, view.dtype, view.offset)
        pointer = self.pointers.setdefault(key, f"p{len(self.pointers)}")
        return f"{pointer}[{' + '.join(terms) or 0}]"

    def _define(self, code: str, dtype: torch.dtype, varies: bool) -> str:
        if (code, dtype) not in self._names:
            name = self._names[code, dtype] = f"v{len(self._names)}"
            (self.inner if varies else self.outer).append(f"{C_TYPES[dtype]} {name} = {code};")
            if varies:
                self._varying.add(name)
        return self._names[code, dtype]


def _elementwise(
    loop: LoopNest, body: _Body, needed: Container[Buffer]
) -> tuple[list[str], int, int]:
    shape, vector = loop.shape, body.vector
    # A scatter may hit an element twice along these, so they go in order, on one thread.
    ordered = [dim for dim, stride in enumerate(loop.stores[0].target.strides) if not stride]
    if vector in ordered:
        body.vector = vector = None
    written = {}
    for target, value in loop.stores:
        element = body.element(target)  # now, since a later store may change a scatter's index
        body.stored[target] = body.value(value)
        if target.buffer and (target.buffer in needed or not target.buffer.temporary):
            written[element] = body.stored[target]
    stores = [f"{element} = {value};" for element, value in written.items()]
    rows = [dim for dim in range(len(shape)) if dim != vector and dim not in ordered]
    count = math.prod(shape[dim] for dim in rows)
    if vector is None:
        return _tasks(shape, rows, _nest(shape, ordered, body.outer + stores)), count, 1
    if count == 1 or count * STRIP * 8 <= shape[vector]:  # few long rows: a task is a column
        lines = body.outer + _vector_loop(vector, "begin", "end", body.inner + stores)
        return _nest(shape, rows + ordered, lines), shape[vector], STRIP
    size = shape[vector]
    if size > LANES and size % LANES and body.loaded.isdisjoint(buffers(loop.writes())):
        lines = _whole_vectors(vector, size, math.ceil(size / LANES), body.inner + stores)
    else:
        lines = _vector_loop(vector, 0, size, body.inner + stores)
    return _tasks(shape, rows, _nest(shape, ordered, body.outer + lines)), count, 1


def _reduction(loop: LoopNest, body: _Body) -> tuple[list[str], int, int]:
    assert loop.reduction is not None
    shape, vector, ((target, value),) = loop.shape, body.vector, loop.stores
    dims = [dim for dim in range(len(shape)) if dim != vector]
    rows = [dim for dim in dims if target.strides[dim]]
    reduced = [dim for dim in dims if not target.strides[dim]]
    kind = _stored_type(target.dtype)
    adds = loop.reduction == "sum" and target.dtype.is_floating_point
    if adds and math.prod(shape) > LONGEST_FLOAT_SUM * target.distinct:
        kind = "double"
    term, result = body.value(value), body.element(target)
    start = identity(loop.reduction, target.dtype).template

    def combine(total: str, term: str) -> str:
        combined = REDUCTIONS[str(loop.reduction)].format(total, f"({kind})({term})")
        return f"{total} = ({kind if adds else C_TYPES[target.dtype]})({combined});"

    def begin(count: int) -> list[str]:
        return [f"{kind} totals[{count}];", *_lanes(count, [f"totals[lane] = {start};"])]

    size = 1 if vector is None else shape[vector]
    if vector is None or (size < LANES and not target.strides[vector]):
        lines = [*body.inner, combine("total", term)]
        lines = _nest(shape, reduced, body.outer + _nest(shape, [vector] * (size > 1), lines))
        lines = [f"{kind} total = {start};", *lines, f"{result} = total;"]
        return _tasks(shape, rows, lines), target.distinct, 1

    if not target.strides[vector]:  # each lane has a total, and those are then folded in halves
        term = f"i{vector} >= chunk * {LANES} ? {term} : {start}" if size % LANES else term
        lines = [*body.inner, combine("totals[lane]", term)]
        lines = _whole_vectors(vector, size, math.ceil(size / LANES), lines)
        lines = [*begin(LANES), *_nest(shape, reduced, body.outer + lines)]
        for half in 8, 4, 2, 1:
            lines += _lanes(half, [combine("totals[lane]", f"totals[lane + {half}]")])
        return _tasks(shape, rows, [*lines, f"{result} = totals[0];"]), target.distinct, 1

    # Down the columns of a matrix: a task keeps the totals of one strip of them in registers.
    chunks, total = math.ceil(min(size, STRIP) / LANES), f"totals[chunk * {LANES} + lane]"
    strips = (*shape, math.ceil(size / STRIP))
    across = partial(_whole_vectors, vector, size, chunks, first=f"i{len(shape)} * {STRIP}")
    lines = [
        *begin(chunks * LANES),
        *_nest(shape, reduced, [*body.outer, UNROLL, *across([*body.inner, combine(total, term)])]),
        UNROLL,
        *across([f"{result} = {total};"]),
    ]
    rows.append(len(shape))
    return _tasks(strips, rows, lines), math.prod(strips[dim] for dim in rows), 1


def _running_sum(loop: LoopNest, body: _Body) -> tuple[list[str], int, int]:
    (totals, value), (target, _) = loop.stores
    body.vector = None
    rows = [dim for dim, stride in enumerate(totals.strides) if stride]
    along = [dim for dim, stride in enumerate(totals.strides) if not stride]
    kind = "double" if target.dtype.is_floating_point else C_TYPES[target.dtype]  # as in PyTorch
    step = f"{body.element(target)} = total += {body.value(value)};"
    lines = [f"{kind} total = 0;", *_nest(loop.shape, along, [*body.outer, step])]
    return _tasks(loop.shape, rows, lines), totals.distinct, 1


def _tasks(shape: tuple[int, ...], dims: list[int], lines: list[str]) -> list[str]:
    """One task for each index of `dims`."""
    indices = []
    for place, dim in enumerate(dims):
        inside = math.prod(shape[later] for later in dims[place + 1 :])
        wrap = f" % {shape[dim]}" if place else ""
        indices.append(f"Index i{dim} = (unsigned long long)task / {inside}{wrap};")
    return ["for (Index task = begin; task < end; task++) {", *indices, *lines, "}"]


def _nest(shape: tuple[int, ...], dims: list[Any], lines: list[str]) -> list[str]:
    for dim in reversed(dims):
        lines = [f"for (Index i{dim} = 0; i{dim} < {shape[dim]}; i{dim}++) {{", *lines, "}"]
    return lines


def _vector_loop(dim: int, first: object, last: object, lines: list[str]) -> list[str]:
    return [SIMD, f"for (Index i{dim} = {first}; i{dim} < {last}; i{dim}++) {{", *lines, "}"]


def _whole_vectors(
    dim: int, size: int, count: int, lines: list[str], first: str = "0"
) -> list[str]:
    """The last vector overlaps the one before it, which is far quicker than a scalar remainder."""
    width = min(size, LANES)
    return [
        f"for (Index chunk = 0; chunk < {count}; chunk++) {{",
        f"Index first = minimum({first} + chunk * {LANES}, {size - width}LL);",
        *_lanes(width, [f"Index i{dim} = first + lane;", *lines]),
        "}",
    ]


def _lanes(count: int, lines: list[str]) -> list[str]:
    return [SIMD, f"for (Index lane = 0; lane < {count}; lane++) {{", *lines, "}"]


def _stored_type(dtype: torch.dtype) -> str:
    """Compilers vectorise loads of bytes more readily than those of `bool`."""
    return C_TYPES[torch.uint8 if dtype == torch.bool else dtype]
