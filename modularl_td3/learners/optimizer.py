"""What a phase's optimiser does, whether it is the built-in Adam or the user's."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from modularl_td3 import checks
from modularl_td3.objectives.phase import LearningRate
from modularl_td3.objectives.support.gradients import frozen_rows, gradients

Gradients = dict[int, Tensor]  # by the weight's position


class PhaseOptimizer(nn.Module, ABC):
    """Numbers live in tensors, so that no graph bakes them in. Turning one on captures anew."""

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
        pairs = zip(learning, gradients(loss, list(learning.values())), strict=True)
        found = {index: gradient for index, gradient in pairs if gradient is not None}
        if found:
            if self.limit.device != loss.device:
                self.to(loss.device)
            with torch.no_grad():
                frozen = [(row, row.clone()) for n in found for row in frozen_rows(weights[n])]
                self._step(weights, found)
                for row, values in frozen:
                    row.copy_(values)
        return [weights[index] for index in found]

    @abstractmethod
    def weights(self) -> list[Tensor]:
        """Return the tensors to train, frozen ones included."""

    @abstractmethod
    def set_lr(self, lr: LearningRate) -> None: ...

    @abstractmethod
    def reset(self) -> None:
        """Forget all earlier steps."""

    @abstractmethod
    def stepping(self, count: int, *, traced: bool) -> AbstractContextManager:
        """Surround the update that follows `count` others, and do what a graph cannot."""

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
