"""Operations written in terms of simpler ones, so that they fuse with their neighbours."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from modularl_td3.capture.cpu.convolutions import convolution, convolution_backward
from modularl_td3.internals import pytorch

aten = torch.ops.aten

# PyTorch's own decompositions serve for these.
BORROWED = """
    _log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data
    elu_backward gelu gelu_backward leaky_relu_backward mish_backward silu_backward
    softplus_backward log_sigmoid_backward logaddexp nan_to_num
    huber_loss huber_loss_backward mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward
    native_batch_norm native_batch_norm_backward native_layer_norm
"""


def _affine(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    product = (torch.mm if left.ndim == 2 else torch.bmm)(left, right)
    product = product if alpha == 1 else alpha * product
    return product if beta == 0 else torch.add(product, bias, alpha=beta)


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    total = x.sum(dim, keepdim, dtype=dtype)
    return total / (x.numel() // total.numel())


def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    mean = x.mean(dim, keepdim=True)
    freedom = x.numel() // mean.numel() - (1 if correction is None else correction)
    variance = (x - mean).square().sum(dim, keepdim) / max(freedom, 0)
    return variance, mean.reshape(variance.shape)


def _layer_norm_backward(
    gradient: Tensor, x: Tensor, shape: list[int], mean: Tensor, rstd: Tensor, gain: Any, *rest: Any
) -> Any:
    """Each use computes its factors anew, which costs less than storing and loading them."""
    if x.ndim == len(shape):
        return NotImplemented
    outer, inner = list(range(x.ndim - len(shape))), list(range(-len(shape), 0))

    def normalised() -> Tensor:
        return (x - mean) * rstd

    def scaled() -> Tensor:
        return gradient if gain is None else gradient * gain

    shift, slope = scaled().mean(inner, True), (scaled() * normalised()).mean(inner, True)
    of_x = (scaled() - shift - normalised() * slope) * rstd
    return of_x, (gradient * normalised()).sum(outer), gradient.sum(outer)


def _norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **to: Any) -> Any:
    x = x.to(to.get("dtype") or x.dtype)
    if order == math.inf:
        return x.abs().amax(dim or (), keepdim)
    if order == 1:
        return x.abs().sum(dim, keepdim)
    return x.square().sum(dim, keepdim).sqrt() if order == 2 else NotImplemented


def _extreme(reduce: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """The greatest or least value, and the first place that has it."""
    if not x.ndim:
        return NotImplemented
    best = reduce(x, dim, True)
    places = torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    first = torch.where((x == best) | (x != x), places, x.shape[dim]).amin(dim, keepdim)
    return best.reshape(first.shape), first


def _place(reduce: Callable[..., Tensor], x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    return NotImplemented if dim is None or not x.ndim else _extreme(reduce, x, dim, keepdim)[1]


def _in_zeros(part: Any, gradient: Tensor, shape: list[int], *where: int) -> Tensor:
    whole = gradient.new_zeros(shape)
    part(whole, *where).copy_(gradient)
    return whole


def _padded(x: Tensor, pads: list[int], value: float = 0) -> Any:
    if min(pads, default=0) < 0:
        return NotImplemented
    sides = [(0, 0)] * (x.ndim - len(pads) // 2) + [*zip(pads[::2], pads[1::2], strict=True)][::-1]
    whole = x.new_full([n + sum(side) for n, side in zip(x.shape, sides, strict=True)], value)
    places = (slice(before, before + n) for n, (before, _) in zip(x.shape, sides, strict=True))
    whole[tuple(places)] = x
    return whole


def _flipped(x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1)) if x.ndim else x
    return x


def _repeat(x: Tensor, repeats: list[int]) -> Tensor:
    pairs = list(zip(repeats, [1] * (len(repeats) - x.ndim) + list(x.shape), strict=True))
    spaced = x.reshape([n for _, size in pairs for n in (1, size)])
    return spaced.expand([n for pair in pairs for n in pair]).reshape([a * b for a, b in pairs])


OWN: dict[Any, Callable[..., Any]] = {
    aten.addmm.default: _affine,
    aten.baddbmm.default: _affine,
    aten.mv.default: lambda matrix, vector: (matrix * vector).sum(-1, dtype=matrix.dtype),
    aten.dot.default: lambda left, right: (left * right).sum(dtype=left.dtype),
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.var_mean.correction: _var_mean,
    aten.var.correction: lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    aten.std.correction: lambda *args, **kwargs: _var_mean(*args, **kwargs)[0].sqrt(),
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    aten.convolution.default: convolution,
    aten.convolution_backward.default: convolution_backward,
    aten.constant_pad_nd.default: _padded,
    aten.linalg_vector_norm.default: _norm,
    aten.max.dim: partial(_extreme, torch.amax),
    aten.min.dim: partial(_extreme, torch.amin),
    aten.argmax.default: partial(_place, torch.amax),
    aten.argmin.default: partial(_place, torch.amin),
    aten.select_backward.default: partial(_in_zeros, aten.select.int),
    aten.slice_backward.default: partial(_in_zeros, aten.slice.Tensor),
    aten.flip.default: _flipped,
    aten.repeat.default: _repeat,
}


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Each returns the operation's results in any layout, or `NotImplemented`."""
    operations = [getattr(aten, name).default for name in BORROWED.split()]
    return pytorch.decompositions(operations) | OWN


def one_by_one(name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run the foreach operation of `name` on each of its tensors, or return `NotImplemented`."""
    other_names = {"maximum": "clamp_min", "minimum": "clamp_max", "norm": "linalg_vector_norm"}
    stem = name.removesuffix("_")
    operation = getattr(aten, other_names.get(stem, stem) + name.removeprefix(stem), None)
    scaled = stem in ("addcmul", "addcdiv") and len(args) == 4
    if operation is None or "out" in kwargs or (scaled and isinstance(args[3], Tensor)):
        return NotImplemented
    results = []
    for index in range(len(next(arg for arg in args if isinstance(arg, list | tuple)))):
        own = [arg[index] if isinstance(arg, list | tuple) else arg for arg in args]
        options = {"value": own.pop()} if scaled else kwargs
        if stem == "norm" and len(own) == 3:
            options = {"dtype": own.pop()}
        results.append(operation(*own, **options))
    return results if name == stem else None
