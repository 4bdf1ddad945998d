"""Running standardisation of a network's input."""

import math
from typing import Any

import torch
from torch import Tensor, nn

LIMIT = 10.0  # deviations; a feature that has barely moved yet would give any number
ROUNDING = 1e-5  # of the mean: less spread than this is float32's noise on a constant
VERSION_1_FLOOR = 0.01


class RunningNormalizer(nn.Module):
    """Standardises [..., size] by the mean and variance of all rows seen in training mode.

    A feature's unit does not matter, unless the weights come from format version 1. Those keep
    their formula, which adds `deviation_floor` to the deviation and has no limit.
    """

    mean: Tensor
    variance: Tensor
    count: Tensor
    deviation_floor: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("deviation_floor", torch.zeros(()))
        self.register_load_state_dict_pre_hook(keep_version_1_formula)

    def forward(self, inputs: Tensor, sample: Tensor | None = None) -> Tensor:
        """In training mode, first learn from `sample`, which defaults to the inputs."""
        if self.training:
            self._update((inputs if sample is None else sample).detach())
        is_old = self.deviation_floor > 0
        rounding = ROUNDING * self.mean.abs() + math.sqrt(torch.finfo(torch.float32).tiny)
        floor = self.deviation_floor.where(is_old, rounding)
        standard = (inputs - self.mean) / (self.variance.sqrt() + floor)
        return standard.where(is_old, standard.clamp(-LIMIT, LIMIT))

    def _update(self, sample: Tensor) -> None:
        """Pool the moments of the old rows and the new."""
        rows = sample.reshape(-1, sample.shape[-1])
        if not len(rows):
            return
        variance, mean = torch.var_mean(rows, dim=0, correction=0)
        self.count.add_(len(rows))
        share = len(rows) / self.count.to(mean.dtype)
        shift = mean - self.mean
        # Weighed, not shifted: the initial 1 would swallow the variance of a small unit.
        self.variance.mul_(1 - share).add_(share * (variance + (1 - share) * shift.square()))
        self.mean.add_(share * shift)


def keep_version_1_formula(
    module: nn.Module, state: dict[str, Any], prefix: str = "", *_: Any
) -> None:
    """Give a floor to each of the module's normalisers whose saved state has none."""
    for key, floor in module.state_dict(prefix=prefix).items():
        saved = key.removesuffix("deviation_floor") + "variance"
        if key.endswith("deviation_floor") and saved in state:
            state.setdefault(key, torch.full_like(floor, VERSION_1_FLOOR))
