"""Collects steps, and knows which buffer stands for the memory of each tensor of a sample run."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from modularl_td3.capture.cpu.formulas import REDUCTIONS, cast, constant
from modularl_td3.capture.cpu.layouts import broadcast, dense_strides, independent, permuted
from modularl_td3.capture.cpu.steps import (
    Buffer,
    Expression,
    Formula,
    LoopNest,
    Step,
    Store,
    View,
    substitute,
    views,
)

MOST_UNROLLED = 4  # a reduction of so few values is elementwise, and fuses with its neighbours


class Builder:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._buffers: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()

    def adopt(self, tensor: Tensor, *, outside: bool) -> bool:
        """Give a tensor's memory a buffer, and return False if it already had one."""
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            raise NotImplementedError("it has a sparse or lazily conjugated tensor")
        if not tensor.is_cpu:
            raise NotImplementedError(f"it moves a tensor from the CPU to {tensor.device}")
        storage = tensor.untyped_storage()
        if storage in self._buffers:
            buffer = self._buffers[storage]
            buffer.nbytes = max(buffer.nbytes, storage.nbytes())  # `out=` may have resized it
            return False
        self._buffers[storage] = Buffer(storage.nbytes(), storage if outside else None)
        return True

    def view(self, tensor: Tensor) -> View:
        buffer = self._buffers[tensor.untyped_storage()]
        offset = int(tensor.storage_offset())
        return View(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    def operand(self, value: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Expression:
        if isinstance(value, Tensor):
            return cast(broadcast(self.view(value), tuple(shape)), dtype)
        return constant(value, dtype)

    def temporary(self, dtype: torch.dtype, shape: tuple[int, ...]) -> View:
        return View(Buffer(math.prod(shape) * dtype.itemsize), dtype, shape, dense_strides(shape))

    def assign(self, tensor: Tensor, value: Expression) -> None:
        storage = tensor.untyped_storage()
        buffer = self._buffers[storage]
        if buffer.temporary and self.view(tensor).distinct * tensor.itemsize == buffer.nbytes:
            self._buffers[storage] = Buffer(buffer.nbytes)  # what is written once can be inlined
        self.store(self.view(tensor), value)

    def store(self, target: View, value: Expression) -> None:
        if 0 in target.shape:
            return
        target, value = broadcast(target, target.shape), cast(value, target.dtype)
        if not all(view == target or independent(view, target) for view in views(value)):
            value = self.copied(value, like=target)
        self.steps.append(LoopNest(target.shape, [Store(target, value)]))

    def copied(self, value: Expression, *, like: View) -> View:
        """Compute `value` into a temporary, which later writes to its sources leave alone."""
        copy = self.temporary(like.dtype, like.shape)
        self.store(copy, value)
        return broadcast(copy, copy.shape)

    def reduce(
        self, target: View, reduction: str, value: Expression, shape: tuple, dims: list[int]
    ) -> None:
        """Combine `value`, of `shape`, along `dims`. `target` may or may not keep those."""
        kept = [dim for dim in range(len(shape)) if dim not in dims]
        if len(target.shape) == len(shape):
            target = permuted(target, kept)
        value = cast(value, target.dtype)
        long = [dim for dim in dims if shape[dim] > 1]
        if len(long) > 1 or (long and shape[long[0]] > MOST_UNROLLED):
            strides = dict(zip(kept, target.strides, strict=True))
            spread = tuple(strides.get(dim, 0) for dim in range(len(shape)))
            target = target._replace(shape=shape, strides=spread)
            self.steps.append(LoopNest(shape, [Store(target, value)], reduction))
            return

        def term(index: int) -> Expression:
            def select(view: View) -> View:
                offset = view.offset + sum(index * view.strides[dim] for dim in long)
                return permuted(view, kept)._replace(offset=offset)

            return substitute(value, select)

        total = term(0)
        for index in range(1, shape[long[0]] if long else 1):
            total = Formula(REDUCTIONS[reduction], target.dtype, (total, term(index)))
        self.store(target, total)
