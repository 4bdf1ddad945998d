"""Convolutions as matrix multiplications, which read each window of an image in place."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

MOST_PARTIAL_SUMS = 8  # of a kernel's gradient, over parts of the batch, for threads to share


def _window_product(left: Tensor, right: Tensor, row_dims: int) -> Tensor:
    """[stack, *rows, *inner] @ [stack, inner, columns]. Its rule needs no flat copy of `left`."""
    return left.flatten(1 + row_dims).flatten(1, row_dims) @ right


_library = torch.library.Library("modularl_td3", "FRAGMENT")
_library.define("window_product(Tensor left, Tensor right, int row_dims) -> Tensor")
_library.impl("window_product", _window_product, "CPU")
window_product = torch.ops.modularl_td3.window_product


def convolution(x: Tensor, kernel: Tensor, bias: Tensor | None, *options: Any) -> Any:
    stride, padding, *_ = options
    if not _is_plain(x, *options):
        return NotImplemented
    out = _correlated(_windows(_padded(x, padding), kernel.shape[2:], stride), kernel)
    return (out if bias is None else out + bias).movedim(-1, 1)


def convolution_backward(gradient: Tensor, x: Tensor, kernel: Tensor, _: Any, *options: Any) -> Any:
    stride, padding, *_, wanted = options
    if not _is_plain(x, *options[:-1]):
        return NotImplemented
    rows, sizes = gradient.movedim(1, -1).contiguous(), kernel.shape[2:]  # [batch, *place, filter]
    parts, dims = math.gcd(len(x), MOST_PARTIAL_SUMS), len(sizes) + 1
    windows = _windows(_padded(x, padding), sizes, stride).unflatten(0, (parts, -1))
    by_weight = windows.permute(0, *range(1 + dims, 1 + 2 * dims), *range(1, 1 + dims))
    of_kernel = window_product(by_weight, rows.view(parts, -1, len(kernel)), dims).sum(0)
    of_kernel = of_kernel.view(*sizes, *kernel.shape[1::-1]).movedim((-1, -2), (0, 1))
    of_x = _spread_back(rows, kernel, x.shape, stride, padding) if wanted[0] else None
    return of_x, of_kernel, rows.view(parts, -1, len(kernel)).sum(1).sum(0)


def _is_plain(x: Tensor, *options: Any) -> bool:
    *sizes, transposed, _, groups = options
    is_spelt_out = all(len(one) == x.ndim - 2 for one in sizes)
    is_dense = groups == 1 and set(sizes[2]) == {1} and not transposed
    return x.dtype == torch.float32 and bool(x.numel()) and is_spelt_out and is_dense


def _padded(x: Tensor, padding: list[int]) -> Tensor:
    """[batch, channel, *place] -> [batch, *place, channel]"""
    pads = [pad for pad in reversed(padding) for _ in range(2)]
    return F.pad(x.movedim(1, -1), [0, 0, *pads]) if any(pads) else x.movedim(1, -1)


def _windows(x: Tensor, sizes: Any, stride: Any) -> Tensor:
    """[batch, *place, channel] -> [batch, *place of the window, *place in it, channel]"""
    for dim, (size, step) in enumerate(zip(sizes, stride, strict=True), start=1):
        x = x.unfold(dim, size, step)
    return x.movedim(1 + len(sizes), -1)


def _correlated(windows: Tensor, kernel: Tensor) -> Tensor:
    """With a kernel of [filter, channel, *place], return [batch, *place, filter]."""
    weights = kernel.movedim((0, 1), (-1, -2)).reshape(1, -1, len(kernel)).contiguous()
    dims = kernel.ndim - 1
    return window_product(windows[None], weights, dims).view(*windows.shape[:dims], -1)


def _spread_back(rows: Tensor, kernel: Tensor, shape: Any, stride: Any, padding: Any) -> Tensor:
    """The pixels at one offset within the stride meet only the weights at that offset."""
    sizes = kernel.shape[2:]
    cells = [math.ceil((n + 2 * p) / s) for n, p, s in zip(shape[2:], padding, stride, strict=True)]
    reach = [math.ceil(size / s) - 1 for size, s in zip(sizes, stride, strict=True)]
    pads = [(r, n - m) for r, n, m in zip(reach, cells, rows.shape[1:-1], strict=True)]
    rows = F.pad(rows, [0, 0, *itertools.chain(*reversed(pads))])
    pieces = []
    for offsets in itertools.product(*map(range, stride)):
        own = kernel[(..., *_spaced(offsets, stride))]
        if not own.numel():
            pieces.append(rows.new_zeros(len(rows), *cells, shape[1]))
            continue
        unread = (slice(r + 1 - n, None) for r, n in zip(reach, own.shape[2:], strict=True))
        windows = _windows(rows[(slice(None), *unread)], own.shape[2:], [1] * len(sizes))
        pieces.append(_correlated(windows, own.transpose(0, 1).flip(list(range(2, own.ndim)))))
    whole = pieces[0]
    if len(pieces) > 1:
        whole = rows.new_empty(
            len(rows), *map(math.prod, zip(cells, stride, strict=True)), shape[1]
        )
        for offsets, piece in zip(itertools.product(*map(range, stride)), pieces, strict=True):
            whole[(slice(None), *_spaced(offsets, stride))] = piece
    inside = (slice(p, p + n) for p, n in zip(padding, shape[2:], strict=True))
    return whole[(slice(None), *inside)].movedim(-1, 1)


def _spaced(offsets: Any, stride: Any) -> list[Any]:
    return [slice(offset, None, step) for offset, step in zip(offsets, stride, strict=True)]
