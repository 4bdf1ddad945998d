"""A stack of the critics' weights and its rows share their memory, and so their gradient.

An optimiser may hold either, and a term of a loss may be computed from either.
"""

import threading
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor

from modularl_td3.internals import pytorch
from modularl_td3.internals.patching import replaced


class _Thread(threading.local):
    def __init__(self) -> None:
        self.wants_stacks = False


_thread = _Thread()


class SharedGradient:
    """A hook that keeps each row's `.grad` a view of the stack's, before and after any backward."""

    def __init__(self, stack: Tensor, rows: list[Tensor]) -> None:
        self.stack, self.rows = stack, rows
        self._whole: Tensor | None = None
        self._parts: list[Tensor | None] = [None] * len(rows)
        for tensor in stack, *rows:
            for hooks in pytorch.gradient_hooks(tensor):
                for key in [key for key, hook in hooks.items() if type(hook) is SharedGradient]:
                    del hooks[key]
            learns = tensor.requires_grad
            tensor.requires_grad_(True).register_hook(self)
            tensor.register_post_accumulate_grad_hook(self)
            tensor.requires_grad_(learns)
        self._share()

    def __call__(self, gradient: Tensor | None) -> None:
        if gradient is not None and not _thread.wants_stacks:  # or nothing is added to `.grad`
            self._share()

    def _share(self) -> None:
        """Whichever side has had its `.grad` cleared or replaced passes that on to the other."""
        stack, parts = self.stack, [row.grad for row in self.rows]
        if stack.grad is self._whole:
            if all(map(is_, parts, self._parts)):
                return
            stack.grad = _joined(parts, stack)
        whole = self._whole = stack.grad
        for index, row in enumerate(self.rows):
            part = whole[index] if whole is not None and row.requires_grad else None
            row.grad = self._parts[index] = part


def shared_gradient(weight: Tensor) -> SharedGradient | None:
    hooks = pytorch.gradient_hooks(weight)[0].values()
    return next((hook for hook in hooks if type(hook) is SharedGradient), None)


def have_own_rules(rows: Iterable[Tensor]) -> bool:
    """Whether one is frozen or has a user's hook, so that a pass must run on the rows."""
    return any(not row.requires_grad or _count_hooks(row) > 2 for row in rows)


def for_a_pass(stacks: list[Tensor], rows: list[list[Tensor]], *, as_rows: bool) -> list[Any]:
    """Return each stack, or a tuple of its rows, such that a gradient reaches both sides."""
    if torch.compiler.is_dynamo_compiling() or not stacks:
        return stacks
    found = _FanOut.apply(as_rows, len(stacks), *stacks, *chain(*rows))
    return _in_groups(found, len(stacks)) if as_rows else found


def gradients(loss: Tensor, weights: list[Tensor]) -> list[Tensor | None]:
    """`torch.autograd.grad`, where a stack and its rows also get what reached the other."""
    links = [link for link in dict.fromkeys(map(shared_gradient, weights)) if link]
    sides = [tensor for link in links for tensor in (link.stack, *link.rows)]
    wanted = [tensor for tensor in dict.fromkeys([*weights, *sides]) if tensor.requires_grad]
    found = dict(zip(wanted, of_both_sides(loss, wanted), strict=True))
    for link in links:
        whole, of_rows = found.get(link.stack), _joined(list(map(found.get, link.rows)), link.stack)
        if of_rows is not None:
            found[link.stack] = of_rows if whole is None else whole + of_rows
        if whole is not None:
            found |= zip(link.rows, found[link.stack].unbind(), strict=True)
    return [found[weight] for weight in weights]


def of_both_sides(loss: Tensor, leaves: list[Tensor], **options: Any) -> Sequence[Any]:
    """`torch.autograd.grad` for leaves that have a row's stack too. Saying so spares asking."""
    with replaced(_thread, "wants_stacks", True):
        return torch.autograd.grad(loss, leaves, allow_unused=True, **options)


def frozen_rows(weight: Tensor) -> list[Tensor]:
    """Return the rows of a stack that must not move when an optimiser moves the stack."""
    link = shared_gradient(weight)
    rows = link.rows if link and link.stack is weight else []
    return [row for row in rows if not row.requires_grad]


class _FanOut(torch.autograd.Function):
    """The gradient goes to the stack, or to the rows if a caller asks for theirs alone."""

    @staticmethod
    def forward(ctx: Any, as_rows: bool, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # an optimiser skips a weight that has no gradient
        ctx.as_rows, ctx.stacks = as_rows, tensors[:count]
        # Detached and no views, or a layer could not write to its weight, as `max_norm` does.
        given = chain(*map(Tensor.unbind, ctx.stacks)) if as_rows else ctx.stacks
        return tuple(tensor.detach() for tensor in given)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        to_stacks, to_rows = [], []
        groups = _in_groups(given, len(ctx.stacks))
        for stack, parts, (node, _) in zip(ctx.stacks, groups, ctx.next_functions, strict=False):
            whole, rows = None, [None] * len(stack)
            if _thread.wants_stacks or pytorch.gradient_is_wanted(node):
                whole = _joined(parts, stack) if ctx.as_rows else parts[0]
            elif ctx.as_rows or parts[0] is not None:
                rows = parts if ctx.as_rows else parts[0].unbind()
            to_stacks.append(whole)
            to_rows += rows
        return None, None, *to_stacks, *to_rows


def _in_groups(items: Sequence[Any], count: int) -> list[Any]:
    size = len(items) // count
    return [items[start : start + size] for start in range(0, len(items), size)]


def _joined(parts: Sequence[Tensor | None], stack: Tensor) -> Tensor | None:
    if all(part is None for part in parts):
        return None
    zeros = (stack.new_zeros(stack.shape[1:]) if part is None else part for part in parts)
    return torch.stack([part.to(stack) for part in zeros])


def _count_hooks(tensor: Tensor) -> int:
    return sum(map(len, pytorch.gradient_hooks(tensor)))
