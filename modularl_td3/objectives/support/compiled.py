"""A loss's method as one compiled call, whose result still takes part in the caller's backward.

The graph computes the gradients along with the loss, and `backward` only hands them over.
"""

import warnings
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from modularl_td3.capture import Captured
from modularl_td3.columns import Columns, flat
from modularl_td3.errors import InputError
from modularl_td3.internals.pytorch import views_like, without_gradient_hooks
from modularl_td3.objectives.support.gradients import for_a_pass, of_both_sides, shared_gradient
from modularl_td3.objectives.support.sharing import in_a_call, one_call
from modularl_td3.replay.layout import Layout

LOSS = "loss itself"  # names the first of (loss, metadata)


class Leaves(tuple[Tensor, ...]):
    """The tensors that a gradient is for, as part of its name."""

    def __repr__(self) -> str:
        return repr(list(map(id, self)))


class CompiledMethod:
    """Stands in for a loss's method that returns (loss, metadata) or a TensorDict."""

    def __init__(self, loss: nn.Module, method: str) -> None:
        self._loss, self._method = loss, method
        self._name = "loss" if method == "forward" else method.replace("_", " ")
        self._steps = [Captured(partial(self._step, on), name=self._name) for on in (False, True)]
        self._eager: list[tuple[Any, dict[Any, Tensor]]] = []  # from the call that gave up

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or in_a_call() or kwargs or len(args) != 1:
            return self._plain(*args, **kwargs)
        (batch,), learns = args, torch.is_grad_enabled()
        if not (isinstance(batch, TensorDictBase) and self._steps[learns].enabled):
            return self._plain(batch)
        columns = flat(batch)
        if learns and any(column.requires_grad for column in columns.values()):
            warnings.warn(
                f"The {self._name} runs eagerly, which is slower: the batch has entries that "
                "require a gradient. Detach them, or make what computes them part of the networks.",
                stacklevel=1,
            )
            return self._plain(batch)

        results = self._steps[learns](columns, Layout.of(batch))
        if self._eager:
            result, written = self._eager.pop()
            batch.update(written)
            return result
        found: dict[str, dict[Any, Tensor]] = defaultdict(dict)
        for (kind, key, *leaves), tensor in results.items():
            if leaves:
                tensor = _WithGradient.apply(found[kind][key], tensor, *_with_their_rows(leaves[0]))
            found[kind][key] = tensor
        for key, tensor in found["written"].items():
            batch.set(key, tensor)
        if pair := found["pair"]:
            return pair.pop(LOSS), pair
        return TensorDict(found["tensordict"])

    def _plain(self, *args: Any, **kwargs: Any) -> Any:
        with one_call():
            return getattr(type(self._loss), self._method)(self._loss, *args, **kwargs)

    def _step(self, learns: bool, columns: Columns, layout: Layout) -> dict[Any, Tensor]:
        batch = layout.build(columns, device=next(iter(columns.values())).device)
        with torch.set_grad_enabled(learns):
            result = self._plain(batch)
        written = {key: t for key, t in flat(batch).items() if t is not columns.get(key)}
        outputs = {("written", key): tensor for key, tensor in written.items()}
        if isinstance(result, tuple):
            outputs |= {("pair", key): t for key, t in {LOSS: result[0], **result[1]}.items()}
        else:
            outputs |= {("tensordict", key): tensor for key, tensor in flat(result).items()}

        results: dict[Any, Tensor] = {name: tensor.detach() for name, tensor in outputs.items()}
        for (kind, key), output in outputs.items():
            if output.requires_grad and output.numel() == 1:
                results |= {(kind, key, leaves): one for leaves, one in _gradients(output).items()}
            elif output.requires_grad:
                shape = f"{key} has shape {list(output.shape)}"
                if str(key).startswith("loss"):
                    raise InputError(
                        f"{shape}, but compile=True needs a scalar. Use reduction='mean' or 'sum', "
                        "or leave compile out."
                    )
                self._steps[learns].give_up(f"{shape} and a gradient (detach it)")
                self._eager.append((result, written))
                return {}
        return results


def _gradients(output: Tensor) -> dict[Leaves, Tensor]:
    """Return one flat gradient for the leaves of each dtype and device, whoever holds them."""
    nodes, leaves = [torch.autograd.graph.get_gradient_edge(output).node], []
    seen = set(nodes)
    for node in nodes:
        leaves += [node.variable] if hasattr(node, "variable") else []
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    with without_gradient_hooks(leaves):  # they run in the caller's backward
        found = of_both_sides(output, leaves, retain_graph=True)
    groups: dict[tuple, dict[Tensor, Tensor]] = defaultdict(dict)
    for leaf, gradient in zip(leaves, found, strict=True):
        if gradient is not None:
            groups[leaf.dtype, leaf.device][leaf] = gradient.flatten()
    return {Leaves(group): torch.cat(list(group.values())) for group in groups.values()}


def _with_their_rows(leaves: Leaves) -> list[Tensor]:
    links = [link for leaf in leaves if (link := shared_gradient(leaf)) and link.stack is leaf]
    stacks = [link.stack for link in links]
    found = for_a_pass(stacks, [link.rows for link in links], as_rows=False)
    stand_ins = dict(zip(stacks, found, strict=True))
    return [stand_ins.get(leaf, leaf) for leaf in leaves]


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradient: Tensor, *weights: Tensor) -> Tensor:
        ctx.gradient, ctx.weights = gradient, weights
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradient = ctx.gradient * scale.reshape(()).to(ctx.gradient.device)
        return scale, None, *views_like(gradient, ctx.weights)
