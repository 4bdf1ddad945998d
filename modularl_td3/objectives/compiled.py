"""A loss's method as one compiled call, whose result still takes part in the caller's backward.

The graph computes the gradients along with the loss, and `backward` only hands them over.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from modularl_td3.columns import flat
from modularl_td3.errors import InputError
from modularl_td3.internals.pytorch import views_like, without_gradient_hooks
from modularl_td3.objectives.batch_step import BatchStep
from modularl_td3.replay.layout import Layout

Method = Callable[[TensorDictBase], Any]
LOSS = "the loss"  # names the first of (loss, metadata)


class CompiledMethod:
    """Calls `method`, which returns (loss, metadata) or a TensorDict with entries named "loss…"."""

    def __init__(
        self, method: Method, loss: nn.Module, weights: Callable[[], list[Tensor]], name: str
    ) -> None:
        self._method, self._weights, self._name = method, weights, name
        self._reached: dict[tuple[int, ...], list[Tensor]] = {}  # by their ids
        self._steps = {
            learns: BatchStep(partial(self._step, learns), name=name, watch=[loss])
            for learns in (False, True)
        }

    def __call__(self, batch: TensorDictBase) -> Any:
        columns, layout = flat(batch), Layout.of(batch)
        learns = torch.is_grad_enabled()
        if learns and any(column.requires_grad for column in columns.values()):
            warnings.warn(
                f"The {self._name} runs eagerly, which is slower: the batch has entries that "
                "require a gradient. Detach them, or make what computes them part of the networks.",
                stacklevel=1,
            )
            return self._method(batch)

        outputs: dict[Any, Tensor] = {}
        for (kind, key, *ids), tensor in self._steps[learns](columns, layout).items():
            if kind == "written":
                batch.set(key, tensor)
            elif kind == "gradient":
                outputs[key] = _WithGradient.apply(outputs[key], tensor, *self._reached[ids[0]])
            else:
                outputs[key], is_pair = tensor, kind == "pair"
        return (outputs.pop(LOSS), outputs) if is_pair else TensorDict(outputs)

    def _step(self, learns: bool, batch: TensorDictBase) -> dict[Any, Tensor]:
        before = flat(batch)
        with torch.set_grad_enabled(learns):
            result = self._method(batch)
        if isinstance(result, tuple):
            kind, outputs, losses = "pair", {LOSS: result[0], **result[1]}, [LOSS]
        else:
            kind, outputs = "tensordict", flat(result)
            losses = [key for key in outputs if isinstance(key, str) and key.startswith("loss")]
        results: dict[Any, Tensor] = {(kind, key): t.detach() for key, t in outputs.items()}
        written = {key: t for key, t in flat(batch).items() if t is not before.get(key)}
        results |= {("written", key): tensor.detach() for key, tensor in written.items()}
        for key in losses:
            if outputs[key].requires_grad:
                gradients = self._gradients(key, outputs[key])
                results |= {("gradient", key, ids): joined for ids, joined in gradients.items()}
        return results

    def _gradients(self, key: Any, loss: Tensor) -> dict[tuple[int, ...], Tensor]:
        """Return one flat tensor for the weights of each dtype, under their ids."""
        if loss.ndim:
            raise InputError(
                f"{key} has shape {list(loss.shape)}, but compile=True needs a scalar. "
                "Use reduction='mean' or 'sum', or leave compile out."
            )
        weights = [weight for weight in self._weights() if weight.requires_grad]
        with without_gradient_hooks(weights):  # they run in the caller's backward
            found = torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True)
        by_dtype: dict[torch.dtype, dict[Tensor, Tensor]] = defaultdict(dict)
        for weight, gradient in zip(weights, found, strict=True):
            if gradient is not None:
                by_dtype[weight.dtype][weight] = gradient.flatten()
        groups = {tuple(map(id, group)): group for group in by_dtype.values()}
        self._reached |= {ids: list(group) for ids, group in groups.items()}
        return {ids: torch.cat(list(group.values())) for ids, group in groups.items()}


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradient: Tensor, *weights: Tensor) -> Tensor:
        ctx.gradient, ctx.weights = gradient, weights
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return scale, None, *views_like(ctx.gradient * scale, ctx.weights)
