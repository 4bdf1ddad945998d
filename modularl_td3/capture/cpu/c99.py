"""Writes a trace as portable C: plain loops over static arrays, with nothing but math.h."""

import math
import re
import textwrap
from dataclasses import dataclass, field

import numpy as np
import torch

from modularl_td3.capture.cpu.formulas import C_TYPES, LIBRARY_FUNCTIONS, REDUCTIONS, identity
from modularl_td3.capture.cpu.inlining import inlined
from modularl_td3.capture.cpu.lowering import lower
from modularl_td3.capture.cpu.steps import (
    Buffer,
    Expression,
    Formula,
    LoopNest,
    Matmul,
    Step,
    Store,
    TorchCall,
    View,
    buffers,
)
from modularl_td3.capture.trace import Trace

TYPES = C_TYPES | {torch.bool: "unsigned char"}
# What prelude.h gives C++. The operands are plain variables, so they may be repeated.
MACROS = {
    "maximum(a, b)": "((a) > (b) || (a) != (a) ? (a) : (b))",
    "minimum(a, b)": "((a) < (b) || (a) != (a) ? (a) : (b))",
    "absolute(a)": "((a) < 0 ? -(a) : (a))",
    "choose(c, a, b)": "((c) ? (a) : (b))",
    "lerp(a, b, w)": "((w) < 0.5f ? (a) + (w) * ((b) - (a)) : (b) + ((w) - 1) * ((b) - (a)))",
}
SPELLINGS = {
    r"sigmoid\((\{0\})\)": r"1 / (1 + exp(-\1))",
    r"\bdouble\(": "(",
    r"\bbool\(": "!!(",
    r"__builtin_inf\(\)": "INFINITY",
    r'__builtin_nan\(""\)': "NAN",
}
MATH = {*LIBRARY_FUNCTIONS, "sqrt", "floor", "ceil", "trunc", "nearbyint"}


class Inexpressible(Exception):
    """Names an operation that has no C."""


@dataclass
class Program:
    """`body` reads the array "input", and writes the array "output". Both hold floats."""

    definitions: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)
    state: dict[str, int] = field(default_factory=dict)  # arrays that last from call to call
    macros: list[str] = field(default_factory=list)
    constant_bytes: int = 0
    variable_bytes: int = 0


def write_c(trace: Trace, prefix: str) -> Program:
    """The trace takes at most one tensor and returns one. Its changing state starts as zeros."""
    lowered = lower(trace)
    steps = inlined(lowered.steps)
    for step in steps:
        if isinstance(step, TorchCall) or (isinstance(step, LoopNest) and step.fault):
            name = (
                getattr(step.function, "__name__", "")
                if isinstance(step, TorchCall)
                else "indexing"
            )
            raise Inexpressible(name.partition(".")[0])
    ends = {view.buffer: "input" for view in lowered.arguments}
    writer = _Writer(prefix, ends | {lowered.results[0].buffer: "output"})
    writer.declare(steps)
    for step in steps:
        writer.write(step)
    return writer.program


class _Writer:
    def __init__(self, prefix: str, names: dict[Buffer | None, str]) -> None:
        self.program, self._prefix, self._names = Program(), prefix, names
        self._lines: list[str] = []
        for head, value in MACROS.items():
            self.program.definitions.append(f"#define {prefix}_{head} {value}")
            self.program.macros.append(f"{prefix}_{head.partition('(')[0]}")

    def declare(self, steps: list[Step]) -> None:
        """Temporary buffers share an array where their lives do not overlap."""
        uses = [[v for v in step.reads() + step.writes() if v.buffer is not None] for step in steps]
        written = {buffer for step in steps for buffer in buffers(step.writes())}
        last = {view.buffer: place for place, views in enumerate(uses) for view in views}
        slots: dict[str, list] = {}  # by name: the dtype, the length, and the last use so far
        for place, view in ((place, view) for place, views in enumerate(uses) for view in views):
            if (buffer := view.buffer) is None or buffer in self._names:
                continue
            name, size = f"{self._prefix}_{len(self._names)}", buffer.nbytes // view.dtype.itemsize
            if buffer.storage is not None and buffer not in written:
                self._define_constant(name, buffer.storage, view.dtype)
            elif buffer.storage is not None:
                slots[name], self.program.state[name] = [view.dtype, size, math.inf], size
            else:
                free = [
                    k for k, (dtype, _, end) in slots.items() if dtype == view.dtype and end < place
                ]
                name = min(free, key=lambda k: abs(slots[k][1] - size), default=name)
                slots[name] = [view.dtype, max(size, slots.get(name, [0, 1])[1]), last[buffer]]
            self._names[buffer] = name
        for name, (dtype, size, _) in slots.items():
            self.program.definitions.append(f"static {TYPES[dtype]} {name}[{size}];")
            self.program.variable_bytes += size * dtype.itemsize

    def write(self, step: Step) -> None:
        loop = _as_loop(step) if isinstance(step, Matmul) else step
        assert isinstance(loop, LoopNest)
        self._lines, (target, value) = [], loop.stores[0]
        dims = [dim for dim, size in enumerate(loop.shape) if size > 1]
        if loop.reduction is None:
            for target, value in loop.stores:
                self._lines.append(f"{self._element(target, dims)} = {self._value(value, dims)};")
            self.program.body += _nest(loop.shape, dims, self._lines)
            return
        term = self._value(value, dims)
        self._lines.append(
            f"total = {self._spelt(REDUCTIONS[loop.reduction]).format('total', term)};"
        )
        self._lines += [
            f"{self._element(running, dims)} = total;" for running, _ in loop.stores[1:]
        ]
        start = self._spelt(identity(loop.reduction, target.dtype).template)
        inner = _nest(loop.shape, [dim for dim in dims if not target.strides[dim]], self._lines)
        lines = [
            f"{TYPES[target.dtype]} total = {start};",
            *inner,
            f"{self._element(target, dims)} = total;",
        ]
        self.program.body += _nest(loop.shape, [dim for dim in dims if target.strides[dim]], lines)

    def _value(self, expression: Expression, dims: list[int]) -> str:
        if isinstance(expression, View):
            return self._element(expression, dims)
        operands = [
            self._value(operand, dims) if f"{{{place}}}" in expression.template else ""
            for place, operand in enumerate(expression.operands)
        ]
        code = self._spelt(expression.template, expression.dtype).format(*operands)
        code = f"({code}) != 0" if expression.dtype == torch.bool else code
        kind, name = TYPES[expression.dtype], f"v{len(self._lines)}"
        self._lines.append(f"const {kind} {name} = ({kind})({code});")
        return name

    def _element(self, view: View, dims: list[int]) -> str:
        terms = [f"i{dim} * {view.strides[dim]}" for dim in dims if view.strides[dim]]
        terms += [] if view.shift is None else [self._value(view.shift, dims)]
        index = " + ".join([*terms, *[str(view.offset)] * bool(view.offset or not terms)])
        return f"({index})" if view.buffer is None else f"{self._names[view.buffer]}[{index}]"

    def _spelt(self, template: str, dtype: torch.dtype = torch.float32) -> str:
        def function(call: re.Match) -> str:
            if f"{self._prefix}_{call[1]}" in self.program.macros:
                return f"{self._prefix}_{call[0]}"
            if call[1] not in MATH:
                raise Inexpressible(call[1])
            return f"{call[1]}{'' if dtype == torch.float64 else 'f'}("

        for pattern, spelling in SPELLINGS.items():
            template = re.sub(pattern, spelling, template)
        return re.sub(r"(\w+)\(", function, template)

    def _define_constant(
        self, name: str, storage: torch.UntypedStorage, dtype: torch.dtype
    ) -> None:
        values = torch.empty(0, dtype=dtype).set_(storage).numpy()
        text = textwrap.fill(", ".join(map(_literal, values)), 96, break_on_hyphens=False)
        head = f"static const {TYPES[dtype]} {name}[{len(values)}]"
        self.program.definitions.append(f"{head} = {{\n{textwrap.indent(text, '  ')}\n}};")
        self.program.constant_bytes += values.nbytes


def _as_loop(product: Matmul) -> LoopNest:
    """Over [stack, *rows, columns, *inner]. Before epilogues are added, it has no bias or ReLU."""
    left, split = product.left, 1 + (product.row_dims or 1)
    rows, inner = left.shape[1:split], left.shape[split:]
    shape = (left.shape[0], *rows, product.out.shape[2], *inner)

    def spread(stride: int, sizes: tuple[int, ...]) -> list[int]:
        return [stride * math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]

    def over(view: View, *strides: int) -> View:
        return view._replace(shape=shape, strides=strides)

    out, right = product.out.strides, product.right.strides
    factors = (
        over(left, *left.strides[:split], 0, *left.strides[split:]),
        over(product.right, right[0], *spread(0, rows), right[2], *spread(right[1], inner)),
    )
    target = over(product.out, out[0], *spread(out[1], rows), out[2], *spread(0, inner))
    return LoopNest(shape, [Store(target, Formula("{0} * {1}", target.dtype, factors))], "sum")


def _nest(shape: tuple[int, ...], dims: list[int], lines: list[str]) -> list[str]:
    heads = [f"for (long i{dim} = 0; i{dim} < {shape[dim]}; i{dim}++) {{" for dim in dims]
    for head in reversed(heads or ["{"]):
        lines = [head, *(f"  {line}" for line in lines), "}"]
    return lines


def _literal(value: np.generic) -> str:
    if value.dtype.kind != "f":
        return str(int(value))  # type: ignore[call-overload]
    if not np.isfinite(value):
        return "NAN" if np.isnan(value) else "-" * bool(np.signbit(value)) + "INFINITY"
    return f"{value!s}{'f' * (value.dtype == np.float32)}"
