"""Running standardisation of a network's input."""

import torch
from torch import Tensor, nn

# Added to the deviation, so that a feature which has barely moved yet is amplified 100× at most.
DEVIATION_FLOOR = 1e-2


class RunningNormalizer(nn.Module):
    """Standardises [..., size] by the mean and variance of all rows seen in training mode."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, inputs: Tensor, sample: Tensor | None = None) -> Tensor:
        """In training mode, first learn from `sample`, which defaults to the inputs."""
        if self.training:
            self._update((inputs if sample is None else sample).detach())
        return (inputs - self.mean) / (self.variance.sqrt() + DEVIATION_FLOOR)

    def _update(self, sample: Tensor) -> None:
        """Pool the moments of the old rows and the new."""
        rows = sample.reshape(-1, sample.shape[-1])
        if not len(rows):
            return
        variance, mean = torch.var_mean(rows, dim=0, correction=0)
        self.count.add_(len(rows))
        share = len(rows) / self.count.to(mean.dtype)
        shift = mean - self.mean
        self.variance.add_(share * (variance - self.variance + (1 - share) * shift.square()))
        self.mean.add_(share * shift)
