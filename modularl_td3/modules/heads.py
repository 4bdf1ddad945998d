"""How a network reads and writes actions, which are in the environment's units."""

import torch
from torch import Tensor, nn

from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.bounds import ActionBounds
from modularl_td3.modules.entries import Entry


class ActionInput(nn.Module):
    """Scales an action in the environment's units to [..., action_size] in [-1, 1].

    A dimension whose bounds are equal gives 0.

    >>> from modularl_td3 import make_env
    >>> ActionInput(Architecture.from_env(make_env("Pendulum-v1")))(torch.tensor([1.0]))
    tensor([0.5000])
    """

    center: Tensor
    scale: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.entry = Entry("action", architecture.action_shape)
        bounds = _bounds_unless_unit(architecture)
        self.rescales = bounds is not None
        if bounds is not None:
            scale = bounds.half_range.reciprocal().nan_to_num(posinf=0)
            self.register_buffer("center", bounds.center, persistent=False)
            self.register_buffer("scale", scale, persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        action = self.entry.flatten(action)
        return (action - self.center) * self.scale if self.rescales else action


class ActionOutput(nn.Module):
    """Maps [..., action_size] numbers, through tanh, to an action in the environment's units.

    >>> from modularl_td3 import make_env
    >>> ActionOutput(Architecture.from_env(make_env("Pendulum-v1")))(torch.tensor([50.0]))
    tensor([2.])
    """

    low: Tensor
    high: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.shape = architecture.action_shape
        bounds = _bounds_unless_unit(architecture)
        self.rescales = bounds is not None
        if bounds is not None:
            self.register_buffer("low", bounds.low, persistent=False)
            self.register_buffer("high", bounds.high, persistent=False)

    def forward(self, outputs: Tensor) -> Tensor:
        action = outputs.tanh()
        if self.rescales:
            # Unlike center + half_range * action, lerp lands exactly on both ends.
            action = torch.lerp(self.low, self.high, (action + 1) / 2)
        return action if len(self.shape) == 1 else action.reshape((*action.shape[:-1], *self.shape))


def _bounds_unless_unit(architecture: Architecture) -> ActionBounds | None:
    """Most tasks act in [-1, 1], and their graphs need no rescaling."""
    low, high = architecture.action_low, architecture.action_high
    if not low:
        raise InputError(
            "this network needs continuous actions, but the architecture has none. "
            "For discrete ones use make_q_network or make_categorical_actor."
        )
    return None if (set(low), set(high)) == ({-1}, {1}) else ActionBounds(low, high)
