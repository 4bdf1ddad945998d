"""One step of descent on a loss, whichever optimiser takes it."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from modularl_td3 import checks
from modularl_td3.objectives.phase import LearningRate

Gradients = dict[int, Tensor]  # by the weight's position


class Descent(nn.Module, ABC):
    """Numbers live in tensors, so that no graph bakes them in. Turning one on captures anew."""

    unwatched_attributes: tuple[str, ...] = ("lr_schedule",)
    rate: Tensor
    limit: Tensor

    def __init__(self, max_grad_norm: float | None) -> None:
        super().__init__()
        self.lr_schedule: LearningRate | None = None
        self._keep(limit=0.0)
        self.clip(max_grad_norm)

    def clip(self, max_grad_norm: float | None) -> None:
        limit = checks.amount("max_grad_norm", max_grad_norm or 0)
        self.clips = limit > 0
        self.limit.fill_(limit)

    def minimize(self, loss: Tensor) -> list[Tensor]:
        """Take a step, and return the weights that the loss reached."""
        weights = self.weights()
        learning = {index: w for index, w in enumerate(weights) if w.requires_grad}
        if not learning or not loss.requires_grad:
            return []
        found = torch.autograd.grad(loss, list(learning.values()), allow_unused=True)
        gradients = {index: g for index, g in zip(learning, found, strict=True) if g is not None}
        if gradients:
            if self.limit.device != loss.device:
                self.to(loss.device)
            with torch.no_grad():
                self._step(weights, gradients)
        return [weights[index] for index in gradients]

    @abstractmethod
    def weights(self) -> list[Tensor]:
        """Return the tensors to train, frozen ones included."""

    @abstractmethod
    def set_lr(self, lr: LearningRate) -> None: ...

    @abstractmethod
    def before_step(self, count: int) -> None:
        """Bring the tensors up to date for the update that follows `count` others."""

    def after_step(self) -> None:
        """Do what a graph cannot."""

    @abstractmethod
    def _step(self, weights: list[Tensor], gradients: Gradients) -> None: ...

    def _clipped(self, gradients: Gradients) -> Gradients:
        if not self.clips:
            return gradients
        squares = [gradient.square().sum() for gradient in gradients.values()]
        norm = torch.stack(squares).sum().sqrt()
        scale = (self.limit.to(norm.dtype) / (norm + 1e-6)).clamp(max=1)
        return {index: gradient * scale for index, gradient in gradients.items()}

    def _keep(self, **numbers: Any) -> None:
        for name, number in numbers.items():
            self.register_buffer(name, torch.tensor(number, dtype=torch.float64), persistent=False)
