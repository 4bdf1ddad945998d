"""A stack of the critics' weights and its rows share their memory, and so their gradient.

An optimiser may hold either, and a term of a loss may be computed from either.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor

from modularl_td3.internals import pytorch
from modularl_td3.internals.patching import replaced


class _Thread(threading.local):
    def __init__(self) -> None:
        self.asks_for_both = False  # in `of_both_sides`


_thread = _Thread()


class SharedGradient:
    """Keeps each row's `.grad` a view of the stack's. It is a hook of all of them."""

    def __init__(self, stack: Tensor, rows: list[Tensor]) -> None:
        if earlier := shared_gradient(stack):
            earlier.share()
        self.stack, self.rows = stack, rows
        self.is_growing = False  # whether the tensor whose hooks are running got a gradient
        self._whole: Tensor | None = None
        self._parts: list[Tensor | None] = [None] * len(rows)
        for tensor in stack, *rows:
            for hooks in pytorch.gradient_hooks(tensor):
                for key in [key for key, hook in hooks.items() if _is_ours(hook)]:
                    del hooks[key]
            learns = tensor.requires_grad
            tensor.requires_grad_(True).register_hook(self)
            # Weakly, because Python cannot free a cycle that goes through this kind of hook.
            tensor.register_post_accumulate_grad_hook(partial(_after, weakref.ref(self)))
            tensor.requires_grad_(learns)
        self.share()

    def __call__(self, gradient: Tensor | None) -> None:
        """Runs before a gradient is added, so that it is not added to one that was cleared."""
        if not _thread.asks_for_both:
            self.is_growing = gradient is not None
            if self.is_growing:
                self.share()

    def share(self, *, stack_grew: bool = False) -> None:
        """Pass on a `.grad` that was cleared or replaced. If both were, the stack's counts."""
        stack, parts = self.stack, [row.grad for row in self.rows]
        if stack.grad is not self._whole or stack_grew:
            reached = [row.requires_grad or row.grad is not None for row in self.rows]
        elif all(map(is_, parts, self._parts)):
            return
        else:
            stack.grad, reached = _joined(parts, stack), [part is not None for part in parts]
        whole = self._whole = stack.grad
        for index, row in enumerate(self.rows):
            part = whole[index] if whole is not None and reached[index] else None
            row.grad = self._parts[index] = part


def _after(reference: Callable[[], Any], tensor: Tensor) -> None:
    if (link := reference()).is_growing:
        link.share(stack_grew=tensor is link.stack and tensor.grad is not None)


def _is_ours(hook: Any) -> bool:
    return type(hook) is SharedGradient or getattr(hook, "func", None) is _after


def shared_gradient(weight: Tensor) -> SharedGradient | None:
    hooks = pytorch.gradient_hooks(weight)[0].values()
    return next((hook for hook in hooks if type(hook) is SharedGradient), None)


def has_hooks(row: Tensor) -> bool:
    """Whether a user has given it one, besides our two."""
    return sum(map(len, pytorch.gradient_hooks(row))) > 2


def for_a_pass(stacks: list[Tensor], rows: list[list[Tensor]], *, as_rows: bool) -> list[Any]:
    """Return each stack, or a tuple of its rows, such that either can be asked for a gradient."""
    if not stacks:
        return []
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
    """`torch.autograd.grad` for leaves that include each stack together with its rows."""
    with replaced(_thread, "asks_for_both", True):  # finding that out would take `_FanOut` long
        return torch.autograd.grad(loss, leaves, allow_unused=True, **options)


def frozen_rows(weight: Tensor) -> list[Tensor]:
    """Return the rows of a stack that must not move when an optimiser moves the stack."""
    link = shared_gradient(weight)
    rows = link.rows if link and link.stack is weight else []
    return [row for row in rows if not row.requires_grad]


class _FanOut(torch.autograd.Function):
    """Gives a gradient to one side only, as the two share a `.grad`.

    That is the stack, unless a row has a hook to run, or the caller asks for the other side alone.
    """

    @staticmethod
    def forward(ctx: Any, as_rows: bool, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # an optimiser skips a weight that has no gradient
        ctx.as_rows, ctx.count, ctx.tensors = as_rows, count, tensors
        # Detached and no views, or a layer could not write to its weight, as `max_norm` does.
        given = chain(*map(Tensor.unbind, tensors[:count])) if as_rows else tensors[:count]
        return tuple(tensor.detach() for tensor in given)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        def is_wanted(node: Any) -> bool:
            return bool(node) and (_thread.asks_for_both or pytorch.gradient_is_wanted(node))

        count, nodes, to_stacks, to_rows = ctx.count, [n for n, _ in ctx.next_functions], [], []
        sides = (_in_groups(one, count) for one in (given, ctx.tensors[count:], nodes[count:]))
        for stack, node, parts, rows, row_nodes in zip(ctx.tensors, nodes, *sides, strict=False):
            hooked, whole = any(map(has_hooks, rows)), None if ctx.as_rows else parts[0]
            if not ctx.as_rows:
                parts = [None] * len(rows) if whole is None else whole.unbind()
            if any(map(is_wanted, row_nodes)) if hooked else not is_wanted(node):
                to_stacks.append(torch.zeros_like(stack) if has_hooks(stack) else None)
                to_rows += parts
                continue
            if whole is None or hooked or not all(row_nodes):
                whole = _joined(list(map(_as_it_would_get, rows, row_nodes, parts)), stack)
            to_stacks.append(whole)
            to_rows += [None] * len(rows)
        return None, None, *to_stacks, *to_rows


def _as_it_would_get(row: Tensor, node: Any, gradient: Tensor | None) -> Tensor | None:
    """A frozen row has no node, and gets nothing. Another gets what its hooks make of it."""
    if node is None or gradient is None:
        return None
    for hook in pytorch.gradient_hooks(row)[0].values():
        if not _is_ours(hook) and (changed := hook(gradient)) is not None:
            gradient = changed
    return gradient


def _in_groups(items: Sequence[Any], count: int) -> list[Any]:
    size = len(items) // count
    return [items[start : start + size] for start in range(0, len(items), size)]


def _joined(parts: Sequence[Tensor | None], stack: Tensor) -> Tensor | None:
    if all(part is None for part in parts):
        return None
    filled = (stack.new_zeros(stack.shape[1:]) if part is None else part for part in parts)
    return torch.stack([part.to(stack) for part in filled])
