"""Holds an inherited actor near the policy that it began as, while its critics catch up."""

import copy
from functools import partial
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn

from modularl_td3.modules.architecture import Architecture

FIRST_RADIUS = 0.02  # in half-ranges
DOUBLINGS = 8  # by then the radius is far wider than the actions' range


class Anchor(nn.Module):
    """Adds a penalty on (π(s) - π₀(s))² to whatever loss trains the actor.

    Its weight is the size of that loss's own gradient by the action, over `radius`. The two balance
    where the actions have moved by `radius`, whatever the unit of the rewards and however wrong the
    critics are. The radius doubles every `updates` updates.
    """

    radius: Tensor
    half_range: Tensor

    def __init__(self, actor: nn.Module, spaces: Architecture, *, updates: int) -> None:
        super().__init__()
        self.original: Any = copy.deepcopy(actor).requires_grad_(False).eval()
        self.updates, self.holds = updates, True
        low, high = map(
            next(actor.parameters()).new_tensor, (spaces.action_low, spaces.action_high)
        )
        half_range = ((high - low) / 2).where(high > low, 1).reshape(spaces.action_shape)
        self.register_buffer("half_range", half_range, persistent=False)
        self.register_buffer("radius", low.new_tensor(FIRST_RADIUS), persistent=False)
        # On the actor, since a loss need not say where it calls that.
        self._hook = actor.register_forward_hook(self._watch)

    def move_to(self, actor: nn.Module) -> None:
        self.original.load_state_dict(actor.state_dict())
        self.holds = True

    def loosen(self, updates_so_far: int) -> None:
        doublings = updates_so_far / self.updates
        if doublings < DOUBLINGS:
            self.radius.fill_(FIRST_RADIUS * 2**doublings)
        else:
            self._hook.remove()

    def _watch(self, actor: nn.Module, inputs: object, pair: object) -> None:
        if (
            self.holds
            and isinstance(pair, TensorDictBase)
            and (action := pair["action"]).requires_grad
        ):
            state = pair.select(*self.original.in_keys).detach()
            distance = (action.detach() - self.original(state)["action"]) / self.half_range
            action.register_hook(partial(self._pulled_back, distance))

    def _pulled_back(self, distance: Tensor, gradient: Tensor) -> Tensor:
        size = (gradient * self.half_range).square().mean().sqrt()
        return gradient + (size / self.radius * distance / self.half_range).to(gradient.dtype)
