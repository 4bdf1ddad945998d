"""TD3+BC (Fujimoto and Gu, 2021)."""

from typing import Any

import modularl_td3 as td3


class TD3BCRecipe(td3.TD3Recipe, section="TD3+BC"):
    """The recipe `td3-bc`, for logged data.

    With `offline` off, the actor imitates its own replay buffer.
    """

    bc_alpha: float = td3.setting(
        2.5, "weight of the critic's value against imitating the logged action; 0 only imitates"
    )

    loss = "modularl_td3:TD3BCLoss"  # type: ignore[assignment]
    offline = True
    normalize = True

    def loss_arguments(self) -> dict[str, Any]:
        return super().loss_arguments() | {"alpha": self.bc_alpha}
