"""One gradient for both ways of holding the critics' weights: as stacks, and as their rows."""

from typing import Any

import torch
from torch import Tensor

from modularl_td3.columns import Columns
from modularl_td3.internals.layers import gradient_hooks


def fan_out(stacks: Columns, critics: list[Columns]) -> Columns:
    """Return views of `stacks` whose gradients reach the stacks and each critic's own tensors."""
    rows = [own[key] for key in stacks for own in critics]
    return dict(zip(stacks, _FanOut.apply(len(stacks), *stacks.values(), *rows), strict=True))


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # an optimiser skips a weight that has no gradient
        size = len(tensors) // count - 1
        rules = [(row.requires_grad, gradient_hooks(row)) for row in tensors[count:]]
        ctx.rules = [rules[start : start + size] for start in range(0, len(rules), size)]
        return tuple(stack.view_as(stack) for stack in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        for_stacks: list[Tensor | None] = []
        for_rows: list[Tensor | None] = []
        for gradient, rules in zip(gradients, ctx.rules, strict=True):
            if gradient is None:
                for_rows += [None] * len(rules)
            else:
                # A copy, or the `.grad`s would share memory and accumulate twice.
                for_rows += gradient.clone().unbind()
                if any(hooks or not learns for learns, hooks in rules):
                    parts = zip(gradient, rules, strict=True)
                    gradient = torch.stack([_as_row_gets(part, *rule) for part, rule in parts])
            for_stacks.append(gradient)
        return None, *for_stacks, *for_rows


def _as_row_gets(gradient: Tensor, learns: bool, hooks: list[Any]) -> Tensor:
    for hook in hooks:
        gradient = gradient if (changed := hook(gradient)) is None else changed
    return gradient if learns else torch.zeros_like(gradient)
