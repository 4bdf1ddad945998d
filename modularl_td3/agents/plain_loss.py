"""`TD3Loss` over plain modules that follow ModulaRL's conventions."""

import copy
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from modularl_td3.errors import InputError
from modularl_td3.objectives.support.params import Tensors, point_at, tensors_in
from modularl_td3.objectives.td3 import TD3Loss


class PlainLoss(TD3Loss):
    """Wraps `actor.get_action(obs)` and `qf(obs, action)`, and keeps its last values for logs."""

    def __init__(self, actor: Any, critics: list[nn.Module]) -> None:
        for name in "get_action", "low_action", "high_action":
            if not hasattr(actor, name):
                raise InputError(
                    f"The actor has no {name!r}. Give it get_action(observation), which returns "
                    "actions in the environment's units, and their low_action and high_action."
                )
        super().__init__(
            TensorDictModule(actor, ["observation"], ["action"], method="get_action"),
            [
                TensorDictModule(q, ["observation", "action"], ["state_action_value"])
                for q in critics
            ],
            bounds=(actor.low_action, actor.high_action),
            # Eager steps gain little from vmap, and a loop runs any module.
            deactivate_vmap=True,
        )
        self.latest: dict[str, Tensor] = {}

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        loss, self.latest = super().value_loss(tensordict)
        return loss, self.latest

    def target_modules(self) -> list[nn.Module]:
        """Return the target actor and critics, as modules that view the targets' memory."""
        critics = tensors_in(self.target_qvalue_network_params)
        return [
            _view(self.actor_network, tensors_in(self.target_actor_network_params)),
            *(_view(one, self._critics.part(critics, n)) for n, one in enumerate(self.critics)),
        ]


def _view(network: TensorDictModule, tensors: Tensors) -> nn.Module:
    view = copy.deepcopy(network).requires_grad_(False).eval()
    point_at(view, tensors)
    return view.module
