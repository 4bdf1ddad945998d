"""The rules of gathers and scatters. A step of its own checks the indices before they are used."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from modularl_td3.capture.cpu.builder import Builder
from modularl_td3.capture.cpu.formulas import cast
from modularl_td3.capture.cpu.layouts import broadcast
from modularl_td3.capture.cpu.rules import Arguments, Rule
from modularl_td3.capture.cpu.steps import (
    Expression,
    Formula,
    LoopNest,
    Store,
    View,
    buffers,
    views,
)

Indices = dict[int, Tensor]  # by the dimension that they index


def _indexed(
    builder: Builder, source: Tensor, indices: Indices, layout: list, *, wrap: bool = False
) -> View:
    """`layout` has, for each dimension of the result, its size and its stride in `source`."""
    shape, strides = tuple(n for n, _ in layout), tuple(s if n > 1 else 0 for n, s in layout)
    shift: Expression = Formula("0", torch.int64)
    for dim, index in indices.items():
        size = source.shape[dim]
        checked = broadcast(_check(builder, index, -size if wrap else 0, size), shape)
        position = f"({{1}} < 0 ? {{1}} + {size} : {{1}})" if wrap else "{1}"
        # `checked` is an operand only so that the check comes first.
        operands = (shift, builder.operand(index, torch.int64, shape), checked)
        shift = Formula(f"{{0}} + {position} * {source.stride(dim)}", torch.int64, operands)
    return builder.view(source)._replace(shape=shape, strides=strides, shift=shift)


def _check(builder: Builder, index: Tensor, least: int, size: int) -> View:
    shape = tuple(index.shape)
    flag = builder.temporary(torch.bool, ())
    position = builder.operand(index, torch.int64, shape)
    outside = Formula(f"({{0}} < {least}) | ({{0}} >= {size})", torch.bool, (position,))
    fault = f"an index is out of bounds for a dimension with size {size}"
    builder.steps.append(LoopNest(shape, [Store(broadcast(flag, shape), outside)], "max", fault))
    return flag


def _along(builder: Builder, given: Arguments, *, whole_slices: bool) -> View | None:
    """The elements that `gather` and `index_select` read, and that their opposites write."""
    source, index = given["self"], given["index"]
    if not source.ndim or not index.ndim:
        return None
    dim = given["dim"] % source.ndim
    shape = list(index.shape)
    if whole_slices:
        shape = [len(index) if d == dim else size for d, size in enumerate(source.shape)]
        index = index[(..., *[None] * (source.ndim - dim - 1))]
    layout = [(size, 0 if d == dim else source.stride(d)) for d, size in enumerate(shape)]
    return _indexed(builder, source, {dim: index}, layout)


def _advanced(builder: Builder, given: Arguments) -> View | None:
    """The elements of `source[indices]`."""
    source = given["self"]
    indices = {dim: index for dim, index in enumerate(given["indices"]) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices.values()):
        return None
    layout = [(source.shape[d], source.stride(d)) for d in range(source.ndim) if d not in indices]
    place = min(indices) if max(indices) - min(indices) < len(indices) else 0
    spread = (..., *[None] * (len(layout) - place))
    layout[place:place] = [(n, 0) for n in torch.broadcast_tensors(*indices.values())[0].shape]
    indices = {dim: index[spread] for dim, index in indices.items()}
    return _indexed(builder, source, indices, layout, wrap=True)


def _elements(kind: str, builder: Builder, given: Arguments) -> View | None:
    if kind == "advanced":
        return _advanced(builder, given)
    return _along(builder, given, whole_slices=kind == "slices")


def _gather(kind: str, builder: Builder, result: Tensor, given: Arguments) -> Any:
    elements = _elements(kind, builder, given)
    return NotImplemented if elements is None else builder.assign(result, elements)


def _scatter(kind: str, add: bool, builder: Builder, result: Tensor, given: Arguments) -> Any:
    source = next(given[key] for key in ("src", "source", "values", "value") if key in given)
    if "reduce" in given or given.get("alpha", 1) != 1:
        return NotImplemented
    target = _elements(kind, builder, given | {"self": result})
    if target is None or (isinstance(source, Tensor) and source.ndim > len(target.shape)):
        return NotImplemented
    if target.buffer in buffers(list(views(target.shift))):  # it would change checked indices
        return NotImplemented
    if result is not given["self"]:
        builder.store(
            builder.view(result), builder.operand(given["self"], result.dtype, result.shape)
        )
    # `scatter` may have a larger source, of which strides alone select the corner.
    value = builder.operand(source, result.dtype, target.shape)
    if add or given.get("accumulate"):
        if target.buffer in buffers(list(views(value))):  # `store` would copy the sums instead
            value = builder.copied(value, like=target)
        value = Formula("{0} + {1}", result.dtype, (target, cast(value, result.dtype)))
    builder.store(target, value)


SCATTERS = {
    "scatter": partial(_scatter, "elements", False),
    "scatter_add": partial(_scatter, "elements", True),
    "index_copy": partial(_scatter, "slices", False),
    "index_add": partial(_scatter, "slices", True),
    "index_put": partial(_scatter, "advanced", False),
}
INDEXING_RULES: dict[str, Rule] = {
    "gather": partial(_gather, "elements"),
    "index_select": partial(_gather, "slices"),
    "index": partial(_gather, "advanced"),
    **SCATTERS,
    **{f"{name}_": rule for name, rule in SCATTERS.items()},
}
