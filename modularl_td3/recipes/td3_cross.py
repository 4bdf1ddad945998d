"""TD3 with the critics of CrossQ (Bhatt et al., 2024) and XQC (Palenicek et al., 2025)."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import modularl_td3 as td3

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import nn


class TD3CrossRecipe(td3.TD3Recipe, section="Cross TD3"):
    """The recipe `td3-cross`. One set of defaults serves every task, so it has no presets."""

    atoms: int = td3.setting(
        51, "number of evenly spaced returns in a critic's distribution", least=2, most=10_000
    )
    pessimism: float = td3.setting(
        0.6, "the critics' target: their mean at 0, their minimum at 1, or in between", most=1
    )
    saturation_penalty: float = td3.setting(
        0.01, "weight of the penalty that keeps the actor's tanh from saturating; 0 for none"
    )
    joined_pass: bool = td3.setting(
        True, "run the critics on the present and the next pairs as one batch, as in CrossQ"
    )
    unit_norm: bool = td3.setting(
        True, "scale each hidden unit's incoming weights to norm 1 after each update"
    )

    loss = "modularl_td3:CategoricalTD3Loss"  # type: ignore[assignment]
    steps: int = 100_000
    hidden_sizes: tuple[int, ...] = (128, 128)
    critic_hidden_sizes: tuple[int, ...] | None = (128, 128, 128)
    batch_norm: bool = True
    normalize = True
    balance_action = True
    batch_size = 128
    updates_per_step = 1.75  # which stays below the arithmetic of `td3`
    lr = 1e-3
    lr_decay_updates = 170_000
    lr_floor = 0.2
    tau = 0.02
    n_steps = 3
    warmup_steps = 3000
    exploration = "held"
    exploration_noise = 0.2
    policy_noise = 0.1
    average_updates = 3000

    presets: ClassVar = {}

    def unused(self) -> dict[str, td3.Unused]:
        alone = {"pessimism": td3.Unused(type(self).pessimism, "num_critics", "above 1")}
        unused = super().unused() | (alone if self.num_critics == 1 else {})
        if not (self.batch_norm or self.layer_norm):
            unused["unit_norm"] = td3.Unused(False, "batch_norm", "true, or layer_norm is")
        return unused

    def critic_outputs(self) -> int:
        return self.atoms

    def loss_arguments(self) -> dict[str, Any]:
        if self.replay == "lap":
            raise td3.InputError(
                f"lap needs a Huber loss, which {self.recipe} lacks. Use replay prioritized."
            )
        return super().loss_arguments() | {
            "atoms": self.atoms,
            "pessimism": self.pessimism,
            "saturation_penalty": self.saturation_penalty,
            "joined_pass": self.joined_pass,
        }

    def phases(self, loss: td3.TD3Loss) -> list[td3.Phase]:
        critic, actor, *others = super().phases(loss)
        if self.unit_norm:
            critic = replace(critic, after=partial(_normalize, critic.after, *loss.critics))
            actor = replace(actor, after=partial(_normalize, actor.after, loss.actor_network))
        return [critic, actor, *others]


def _normalize(first: Callable[[], object] | None, *networks: nn.Module) -> None:
    if first is not None:
        first()
    td3.normalize_weights(*networks)
