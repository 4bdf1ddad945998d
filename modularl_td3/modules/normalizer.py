"""Running standardisation of a network's input."""

import math
from typing import Any

import torch
from torch import Tensor, nn

LIMIT = 10.0  # deviations; a feature that has barely moved yet would give any number
ROUNDING = 1e-5  # of the mean: less spread than this is float32's noise on a constant
VERSION_1_FLOOR = 0.01
NORMAL_RATIO = math.sqrt(2 / math.pi)  # of the mean distance to the standard deviation
SETTLED = 2**50  # a count of rows, against which no batch changes the statistics


class RunningNormalizer(nn.Module):
    """Standardises [..., size] by the mean and variance of all rows seen in training mode.

    A feature's unit does not matter, and one that has never moved gives 0. One that is mostly at
    rest, such as a contact force, is divided by the size of its moves: its standard deviation is
    far smaller, and would make each move drown the other features.

    Stored statistics keep their own formula: those of format version 1 and `VecNormalize` by a
    `deviation_floor` and a `limit`, and those of version 2 by an infinite `distance`.
    """

    mean: Tensor
    variance: Tensor
    distance: Tensor  # the mean absolute deviation
    count: Tensor
    deviation_floor: Tensor
    limit: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("distance", torch.ones(size))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("deviation_floor", torch.zeros(()))
        self.register_buffer("limit", torch.full((size,), LIMIT))
        self.register_load_state_dict_pre_hook(keep_stored_formula)

    def forward(self, inputs: Tensor, sample: Tensor | None = None) -> Tensor:
        """In training mode, first learn from `sample`, which defaults to the inputs."""
        if self.training:
            self._update((inputs if sample is None else sample).detach())
        spread, limit = self.spread_and_limit()
        return ((inputs - self.mean) / spread).clamp(-limit, limit)

    def spread_and_limit(self) -> tuple[Tensor, Tensor]:
        """Return what each feature is divided by, and what it is then clipped to."""
        has_floor, deviation = self.deviation_floor > 0, self.variance.sqrt()
        rounding = ROUNDING * self.mean.abs() + math.sqrt(torch.finfo(torch.float32).tiny)
        moves = NORMAL_RATIO * self.variance / (self.distance + rounding)
        spread = deviation.maximum(moves) + self.deviation_floor.where(has_floor, rounding)
        # A network has learned nothing about a constant feature, so it must not see it move.
        return spread, self.limit.where(has_floor | (deviation > rounding / 10), 0)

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
        distance = (1 - share) * self.distance + share * (rows - self.mean).abs().mean(0)
        self.distance.copy_(distance.where(self.distance < math.inf, math.inf))


def keep_stored_formula(
    module: nn.Module, state: dict[str, Any], prefix: str = "", *_: Any
) -> None:
    """Give each of the module's normalisers the entries that its saved state lacks."""
    for key, floor in module.state_dict(prefix=prefix).items():
        name = key.removesuffix("deviation_floor")
        if name != key and (variance := state.get(f"{name}variance")) is not None:
            floor = state.setdefault(key, torch.full_like(floor, VERSION_1_FLOOR))
            limit = torch.where(floor[..., None] > 0, math.inf, LIMIT).to(variance)
            state.setdefault(f"{name}limit", limit.expand_as(variance).clone())
            state.setdefault(f"{name}distance", torch.full_like(variance, math.inf))
