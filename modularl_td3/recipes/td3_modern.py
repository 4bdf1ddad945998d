"""TD3 with the later findings that pay on a CPU."""

from __future__ import annotations

from typing import Any, ClassVar

import modularl_td3 as td3


class TD3ModernRecipe(td3.TD3Recipe, section="Modern TD3"):
    """The recipe `td3-modern`. One set of defaults serves every task, so it has no presets."""

    reward_size: float = td3.setting(
        0.4, "scale rewards to this root mean square for the critics; 0 leaves them unscaled"
    )
    pessimism: float = td3.setting(
        0.6, "the critics' target: their mean at 0, their minimum at 1, or in between", most=1
    )
    saturation_penalty: float = td3.setting(
        0.01, "weight of the penalty that keeps the actor's tanh from saturating; 0 for none"
    )

    loss = "modularl_td3:ModernTD3Loss"  # type: ignore[assignment]
    steps: int = 100_000
    hidden_sizes: tuple[int, ...] = (128, 128)
    layer_norm = True
    normalize = True
    balance_action = True
    batch_size = 128
    lr = 1e-3
    lr_decay_updates = 100_000
    lr_floor = 0.2
    optimizer = "adamw"
    actor_weight_decay = 0.1
    critic_weight_decay = 0.1
    tau = 0.01
    n_steps = 3
    warmup_steps = 3000
    exploration_noise = 0.15
    average_updates = 8000

    presets: ClassVar = {}

    def unused(self) -> dict[str, td3.Unused]:
        alone = {"pessimism": td3.Unused(type(self).pessimism, "num_critics", "above 1")}
        return super().unused() | (alone if self.num_critics == 1 else {})

    def loss_arguments(self) -> dict[str, Any]:
        return super().loss_arguments() | {
            "reward_size": self.reward_size,
            "pessimism": self.pessimism,
            "saturation_penalty": self.saturation_penalty,
        }
