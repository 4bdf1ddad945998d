"""The box that actions live in."""

from typing import Any, Self

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torchrl.data import Bounded, Composite, TensorSpec

from modularl_td3.errors import InputError

# Gymnasium environments often write "unbounded" as the largest float32.
LARGEST_BOUND = torch.finfo(torch.float32).max / 2


class ActionBounds(nn.Module):
    """Finite lower and upper limits for each action dimension. They broadcast over any batch."""

    low: Tensor
    high: Tensor

    def __init__(self, low: Any, high: Any) -> None:
        super().__init__()
        low, high = torch.broadcast_tensors(torch.as_tensor(low), torch.as_tensor(high))
        # The spec of a batched env repeats one env's bounds along its leading dimensions.
        while low.ndim > 1 and (low == low[0]).all() and (high == high[0]).all():
            low, high = low[0], high[0]
        _check(low.flatten().tolist(), high.flatten().tolist())
        dtype = torch.get_default_dtype()
        self.register_buffer("low", low.to(dtype, copy=True).contiguous(), persistent=False)
        self.register_buffer("high", high.to(dtype, copy=True).contiguous(), persistent=False)

    @classmethod
    def from_spec(cls, spec: TensorSpec, key: NestedKey = "action") -> Self:
        """Read the bounds of an action spec, or of the entry `key` of a composite one."""
        if isinstance(spec, Composite):
            if key not in spec.keys(include_nested=True):
                raise InputError(f"action_spec has no entry {key!r}. Name the action's key.")
            spec = spec[key]
        if not isinstance(spec, Bounded):
            raise InputError(
                f"action_spec is not of type Bounded but {type(spec).__name__}. "
                "TD3 needs continuous actions with finite bounds."
            )
        return cls(spec.space.low, spec.space.high)

    @property
    def center(self) -> Tensor:
        return (self.high + self.low) / 2

    @property
    def half_range(self) -> Tensor:
        return (self.high - self.low) / 2

    def clamp(self, action: Tensor) -> Tensor:
        return action.clamp(self.low, self.high)


def _check(lows: list[float], highs: list[float]) -> None:
    for dimension, (low, high) in enumerate(zip(lows, highs, strict=True)):
        found = f"action dimension {dimension} has bounds ({low:g}, {high:g})"
        if not (abs(low) < LARGEST_BOUND and abs(high) < LARGEST_BOUND):
            raise InputError(
                f"{found}, but TD3 needs finite ones.\n"
                "Wrap the environment in gymnasium.wrappers.TransformAction with a bounded space."
            )
        if low > high:
            raise InputError(f"{found}: the high bound is below the low bound. Swap them.")
