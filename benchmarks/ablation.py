"""`td3-cross` without one of its ingredients."""

from typing import Any

import modularl_td3 as td3


class ScalarCritics(td3.TD3CrossRecipe):
    """Each critic writes one value, and learns by the loss of `td3-modern`."""

    loss = "modularl_td3:ModernTD3Loss"

    def critic_outputs(self) -> int:
        return 1

    def loss_arguments(self) -> dict[str, Any]:
        return {name: value for name, value in super().loss_arguments().items() if name != "atoms"}


LEFT_OUT: dict[str, dict[str, Any]] = {
    "atoms": {"recipe": "benchmarks.ablation:ScalarCritics"},
    # LayerNorm sees each row alone, so a joined pass would only cost time.
    "batch_norm": {"batch_norm": False, "layer_norm": True, "joined_pass": False},
    "joined_pass": {"joined_pass": False},
    "unit_norm": {"unit_norm": False},
    "balance_action": {"balance_action": False},
    "exploration": {"exploration": "gaussian"},
    "pessimism": {"pessimism": 1},
    "saturation_penalty": {"saturation_penalty": 0},
    "n_steps": {"n_steps": 1},
    "average_updates": {"average_updates": 0},
    "lr_decay_updates": {"lr_decay_updates": 0},
}
# Those that the score does not miss one at a time.
DOUBTFUL = {
    setting: value
    for name in ("unit_norm", "balance_action", "exploration", "saturation_penalty")
    for setting, value in LEFT_OUT[name].items()
}
