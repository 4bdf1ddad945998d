"""One gradient for both ways of holding the critics' weights: as stacks, and as their rows."""

from typing import Any

import torch
from torch import Tensor

from modularl_td3.columns import Columns
from modularl_td3.internals.pytorch import gradient_hooks

Gradients = tuple[Tensor | None, ...]


def fan_out_stacks(stacks: Columns, critics: list[Columns]) -> Columns:
    """Return aliases of `stacks`, whose gradients reach them and each critic's own tensors."""
    return dict(zip(stacks, _fan_out(stacks, critics, as_rows=False), strict=True))


def fan_out_rows(stacks: Columns, critics: list[Columns]) -> list[Columns]:
    """Return such aliases of each critic's rows. A loop is spared parting and joining stacks."""
    rows, count = _fan_out(stacks, critics, as_rows=True), len(critics)
    return [dict(zip(stacks, rows[index::count], strict=True)) for index in range(count)]


def _fan_out(stacks: Columns, critics: list[Columns], *, as_rows: bool) -> tuple[Tensor, ...]:
    rows = [own[key] for key in stacks for own in critics]
    return _FanOut.apply(as_rows, len(critics), *stacks.values(), *rows)


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, as_rows: bool, critics: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # an optimiser skips a weight that has no gradient
        count = len(tensors) // (1 + critics)
        stacks, rows = tensors[:count], tensors[count:]
        ctx.as_rows, ctx.critics = as_rows, critics
        ctx.rules = [(row.requires_grad, gradient_hooks(row)) for row in rows]
        if as_rows:  # of the stacks, in whose place a functional call may have put other tensors
            return tuple(row for stack in stacks for row in stack.detach().unbind())
        return tuple(stack.view_as(stack) for stack in stacks)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        size = ctx.critics
        for_stacks: list[Tensor | None] = []
        for_rows: list[Tensor | None] = []
        for index, start in enumerate(range(0, len(ctx.rules), size)):
            if ctx.as_rows:
                whole, rows = None, gradients[start : start + size]
            else:  # a copy, or the `.grad`s would share memory and accumulate twice
                whole = gradients[index]
                rows = (None,) * size if whole is None else whole.clone().unbind()
            rules = ctx.rules[start : start + size]
            if whole is None or any(hooks or not learns for learns, hooks in rules):
                whole = _joined(rows, rules)
            for_stacks.append(whole)
            for_rows += rows
        return None, None, *for_stacks, *for_rows


def _joined(rows: Gradients, rules: list[tuple[bool, list[Any]]]) -> Tensor | None:
    """Give the stack what its rows get: nothing if they are frozen, and what their hooks make."""
    like = next((row for row in rows if row is not None), None)
    if like is None:
        return None
    parts = []
    for row, (learns, hooks) in zip(rows, rules, strict=True):
        for hook in hooks if row is not None else ():
            row = row if (changed := hook(row)) is None else changed
        parts.append(row if learns and row is not None else torch.zeros_like(like))
    return torch.stack(parts)
