"""Arithmetic on shapes and strides: which elements a view has, and other ways to count them."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from operator import mul

from modularl_td3.capture.cpu.steps import LoopNest, View


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def permuted(view: View, dims: list[int]) -> View:
    """Dimensions that are left out stay at their first index."""
    shape, strides = (tuple([values[dim] for dim in dims]) for values in (view.shape, view.strides))
    return View(view.buffer, view.dtype, shape, strides, view.offset, view.shift)


def broadcast(view: View, shape: tuple[int, ...]) -> View:
    strides = [s if n > 1 else 0 for n, s in zip(view.shape, view.strides, strict=True)]
    padded = (0,) * (len(shape) - len(strides)) + tuple(strides)
    return View(view.buffer, view.dtype, shape, padded, view.offset, view.shift)


def independent(first: View, second: View) -> bool:
    """Whether two views of one loop meet at no index, or only ever at the same one."""
    if first.buffer is not second.buffer:
        return True
    if first.shift is not None or second.shift is not None or first.dtype != second.dtype:
        return False
    if first == second or _last(first) < second.offset or _last(second) < first.offset:
        return True
    spacing = math.gcd(*first.strides, *second.strides)  # such as two columns of a matrix
    return (first.offset - second.offset) % spacing != 0


def byte_range(view: View) -> range:
    """The part of its buffer that holds all of a view's elements."""
    if view.buffer and view.shift is not None:
        return range(view.buffer.nbytes)
    return range(view.offset * view.dtype.itemsize, (_last(view) + 1) * view.dtype.itemsize)


def simplified(loop: LoopNest) -> LoopNest:
    """The same loop in the order of memory, with as few dimensions as its views allow."""
    accessed = loop.writes() + loop.reads()
    leader = max(accessed, key=lambda view: view.distinct if view.buffer else 0)
    order = [dim for dim, size in enumerate(loop.shape) if size > 1]
    order.sort(key=lambda dim: -(leader.strides[dim] or math.inf))
    all_strides = {view.strides for view in accessed}
    dims: list[int] = []
    sizes: list[int] = []
    for dim in order:
        size = loop.shape[dim]
        if dims and all(strides[dims[-1]] == strides[dim] * size for strides in all_strides):
            dims[-1], sizes[-1] = dim, sizes[-1] * size
        else:
            dims.append(dim)
            sizes.append(size)
    shape = tuple(sizes)
    if shape == loop.shape and dims == sorted(dims):
        return loop
    return loop.with_views(shape, lambda v: _with(v, shape, [v.strides[dim] for dim in dims]))


def common_shape(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    """A shape that both reach by splitting dimensions: (6, 4) and (2, 12) give (2, 3, 4)."""
    if math.prod(first) != math.prod(second):
        return None
    cuts = sorted({1, *accumulate(first, mul), *accumulate(second, mul)})
    if any(inner % outer for outer, inner in pairwise(cuts)):
        return None
    return tuple(inner // outer for outer, inner in pairwise(cuts))


def reshaped(loop: LoopNest, shape: tuple[int, ...]) -> LoopNest:
    """Split the dimensions of a simplified loop."""
    if shape == loop.shape:
        return loop
    counter = View(None, loop.stores[0].target.dtype, loop.shape, dense_strides(loop.shape))
    change = seen_through(counter, _with(counter, shape, list(dense_strides(shape))))
    assert change is not None
    return loop.with_views(shape, change)


def seen_through(written: View, read: View) -> Callable[[View], View] | None:
    """Translate views of the loop that wrote some elements to the loop that reads them.

    Return None if `read` has other elements too, or if strides cannot describe the result.
    """
    dims = [dim for dim, size in enumerate(written.shape) if size > 1]
    dims.sort(key=lambda dim: -written.strides[dim])
    rest, origin = read.offset - written.offset, {}
    if rest < 0 or read.dtype != written.dtype or read.shift is not None:
        return None
    for dim in dims:
        origin[dim], rest = divmod(rest, written.strides[dim])
    reach = dict(origin)
    moves: list[tuple[int, int] | None] = []  # along which written dimension, and how far
    for size, stride in zip(read.shape, read.strides, strict=True):
        if size == 1 or not stride:
            moves.append(None)
            continue
        along = next((dim for dim in dims if written.strides[dim] <= stride), None)
        if along is None or stride % written.strides[along]:
            return None
        moves.append((along, stride // written.strides[along]))
        reach[along] += stride // written.strides[along] * (size - 1)
    if rest or any(reach[dim] >= written.shape[dim] for dim in dims):
        return None

    def change(view: View) -> View:
        strides = tuple([view.strides[move[0]] * move[1] if move else 0 for move in moves])
        offset = view.offset + sum(view.strides[dim] * index for dim, index in origin.items())
        return View(view.buffer, view.dtype, read.shape, strides, offset, view.shift)

    return change


def _with(view: View, shape: tuple[int, ...], strides: list[int]) -> View:
    return View(view.buffer, view.dtype, shape, tuple(strides), view.offset, view.shift)


def _last(view: View) -> int:
    return view.offset + sum((n - 1) * s for n, s in zip(view.shape, view.strides, strict=True))
