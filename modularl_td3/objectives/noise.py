"""Target policy smoothing."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.data import TensorSpec

from modularl_td3.errors import InputError
from modularl_td3.modules.bounds import ActionBounds


class TargetNoise(TensorDictModuleBase):
    """Replace an action a by clip(a + ε, low, high), where ε = clip(N(0, σ), -c, c).

    `sigma` and `clip` are fractions of each dimension's half-range, and may be assigned to at any
    time. The noise is part of the loss, so neither `eval()` nor the exploration type turns it off.

    >>> from tensordict import TensorDict
    >>> from torchrl.data import Bounded
    >>> noise = TargetNoise(Bounded(-100, 100, (1,)), sigma=10, clip=0.5)
    >>> noise(TensorDict(action=torch.zeros(99, 1)))["action"].max()
    tensor(50.)
    """

    sigma: Tensor
    clip: Tensor

    def __init__(
        self,
        action_spec: TensorSpec | ActionBounds,
        *,
        sigma: float = 0.2,
        clip: float = 0.5,
        action_key: NestedKey = "action",
    ) -> None:
        super().__init__()
        if not isinstance(action_spec, ActionBounds):
            action_spec = ActionBounds.from_spec(action_spec, action_key)
        self.bounds = action_spec
        self.action_key = action_key
        for name, value in ("sigma", sigma), ("clip", clip):
            self.register_buffer(name, self.bounds.low.new_zeros(()), persistent=False)
            setattr(self, name, float(value))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        action = tensordict[self.action_key]
        noise = (self.sigma * torch.randn_like(action)).clamp(-self.clip, self.clip)
        smoothed = self.bounds.clamp(action + noise * self.bounds.half_range)
        return tensordict.set(self.action_key, smoothed)

    @property
    def action_key(self) -> NestedKey:
        return self.in_keys[0]

    @action_key.setter
    def action_key(self, key: NestedKey) -> None:
        self.in_keys, self.out_keys = [unravel_key(key)], [unravel_key(key)]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("sigma", "clip") and not isinstance(value, Tensor):
            if not value >= 0:
                raise InputError(f"The target noise's {name} is {value!r}, but must be 0 or more.")
            getattr(self, name).fill_(value)  # in place, so that a captured step sees it
        else:
            super().__setattr__(name, value)
