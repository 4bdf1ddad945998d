"""TD3 with the networks of D2RL (Sinha et al., 2020)."""

from typing import ClassVar

import modularl_td3 as td3


class TD3DenseRecipe(td3.TD3Recipe):
    hidden_sizes = (256, 256, 256, 256)
    dense = True

    presets: ClassVar = {
        "Pendulum-v1": td3.TD3Recipe.presets["Pendulum-v1"]
        | {"hidden_sizes": (64,) * 4, "lr_decay_updates": 19_000}
    }
