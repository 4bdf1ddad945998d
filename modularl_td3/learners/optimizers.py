"""One step of descent on a loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from modularl_td3 import checks

LearningRate = float | Callable[[int], float]

BETAS = (0.9, 0.999)
EPSILON = 1e-8
# The moments of a dead unit decay for ever. As denormals they would slow a CPU many times over.
NEGLIGIBLE = 1e-25


class Adam(nn.Module):
    """`torch.optim.Adam` or `AdamW` with clipping and masks, in operations that can be traced.

    Args:
        weights: returns the tensors to train. A function, since moving a loss may replace them.
        lr: a number, or a function of the count given to `schedule`.
    """

    rate: Tensor
    steps: Tensor

    def __init__(
        self,
        weights: Callable[[], list[Tensor]],
        *,
        lr: LearningRate,
        betas: tuple[float, float] = BETAS,
        eps: float = EPSILON,
        max_grad_norm: float | None = None,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__()
        self.weights, self.betas, self.eps = weights, betas, eps
        self.lr_schedule = lr if callable(lr) else None
        self.max_grad_norm = checks.amount("max_grad_norm", max_grad_norm or 0)
        self.weight_decay = checks.amount("weight_decay", weight_decay)
        self.decoupled_weight_decay = decoupled_weight_decay
        first_rate = checks.amount("the learning rate", lr(0) if callable(lr) else lr)
        self.register_buffer("rate", torch.tensor(first_rate, dtype=torch.float64), False)
        self.register_buffer("steps", torch.zeros((), dtype=torch.float64))
        self.means, self.squares, self.masks = nn.Module(), nn.Module(), nn.Module()
        for index, weight in enumerate(weights()):
            self.means.register_buffer(str(index), torch.zeros_like(weight))
            self.squares.register_buffer(str(index), torch.zeros_like(weight))
            self.to(weight.device)

    def schedule(self, count: int) -> None:
        if self.lr_schedule is not None:
            self.rate.fill_(self.lr_schedule(count))

    def minimize(self, loss: Tensor) -> None:
        weights = self.weights()
        gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        if self.steps.device != weights[0].device:
            self.to(weights[0].device)
        with torch.no_grad():
            self._step(weights, self._restrain(dict(enumerate(gradients))))

    def hold_at_zero(self, index: int, alive: Tensor) -> None:
        """Zero the entries of a weight where `alive` is False, and keep them so."""
        if (mask := self.mask(index)) is None:
            self.masks.register_buffer(str(index), alive.clone())
        else:
            mask.copy_(alive)
        for tensor in (self.weights()[index].data, *self._moments(index)):
            tensor.masked_fill_(~alive, 0)

    def mask(self, index: int) -> Tensor | None:
        return getattr(self.masks, str(index), None)

    def _restrain(self, gradients: dict[int, Tensor | None]) -> dict[int, Tensor]:
        masked = {
            index: gradient if (mask := self.mask(index)) is None else gradient.where(mask, 0)
            for index, gradient in gradients.items()
            if gradient is not None
        }
        if not self.max_grad_norm:
            return masked
        norm = torch.stack([gradient.square().sum() for gradient in masked.values()]).sum().sqrt()
        scale = (self.max_grad_norm / (norm + 1e-6)).clamp(max=1)
        return {index: gradient * scale for index, gradient in masked.items()}

    def _step(self, weights: list[Tensor], gradients: dict[int, Tensor]) -> None:
        self.steps.add_(1)
        # Adam's bias corrections, moved from every weight onto two scalars.
        correction = (1 - self.betas[1] ** self.steps).sqrt()
        step_size = self.rate * correction / (1 - self.betas[0] ** self.steps)
        scalars = torch.stack([step_size, self.eps * correction, 1 - self.rate * self.weight_decay])
        step_size, epsilon, shrinkage = scalars.to(weights[0].dtype)

        for index, gradient in gradients.items():
            weight, (mean, square) = weights[index], self._moments(index)
            if self.weight_decay and self.decoupled_weight_decay:
                weight.copy_(_flushed(weight * shrinkage))
            elif self.weight_decay:
                weight.copy_(_flushed(weight))
                gradient = gradient + self.weight_decay * weight
            mean.copy_(_flushed(self.betas[0] * mean + (1 - self.betas[0]) * gradient))
            square.copy_(_flushed(self.betas[1] * square + (1 - self.betas[1]) * gradient.square()))
            weight.sub_(step_size * mean / (square.sqrt() + epsilon))

    def _moments(self, index: int) -> tuple[Tensor, Tensor]:
        return self.means.get_buffer(str(index)), self.squares.get_buffer(str(index))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Make room for the saved masks, which this optimiser may not have yet."""
        for index, weight in enumerate(self.weights()):
            if f"{prefix}masks.{index}" not in state:
                self.masks._buffers.pop(str(index), None)
            elif self.mask(index) is None:
                self.masks.register_buffer(str(index), torch.ones_like(weight, dtype=torch.bool))
        super()._load_from_state_dict(state, prefix, *args)


class UserOptimizer(nn.Module):
    """Any `torch.optim.Optimizer` behind the interface of `Adam`. It cannot be traced."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        self.optimizer = optimizer

    def schedule(self, count: int) -> None:
        """Its owner schedules it."""

    def minimize(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        loss.backward(inputs=[weight for weight in weights if weight.requires_grad])
        self.optimizer.step()

    def get_extra_state(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)


def _flushed(values: Tensor) -> Tensor:
    return values.masked_fill(values.abs() < NEGLIGIBLE, 0)
