"""ReBRAC (Tarasov et al., 2023)."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import modularl_td3 as td3

if TYPE_CHECKING:
    from tensordict.nn import TensorDictModule


class ReBRACRecipe(td3.TD3Recipe, section="ReBRAC"):
    """The recipe `rebrac`, for logged data. Its critics always have layer normalisation."""

    actor_penalty: float = td3.setting(
        0.05, "weight of the actor's squared distance from the logged action"
    )
    critic_penalty: float = td3.setting(
        0.01, "weight of the target action's squared distance from the logged next action"
    )

    loss = "modularl_td3:ReBRACLoss"  # type: ignore[assignment]
    offline = True
    hidden_sizes: tuple[int, ...] = (256, 256, 256)
    batch_size = 1024
    lr = 1e-3

    def make_critic(self, architecture: td3.Architecture, **options: Any) -> TensorDictModule:
        return super().make_critic(replace(architecture, layer_norm=True), **options)

    def loss_arguments(self) -> dict[str, Any]:
        own = {"actor_penalty": self.actor_penalty, "critic_penalty": self.critic_penalty}
        return super().loss_arguments() | own

    def replay_transforms(self, usual: list[Any]) -> list[Any]:
        return [td3.NextAction(), *usual]
