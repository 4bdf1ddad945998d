"""TD3 for sparse rewards."""

from typing import ClassVar

import modularl_td3 as td3


class TD3MemoriesRecipe(td3.TD3Recipe):
    exploration = "ou"
    exploration_noise = 0.3
    noise_decay_steps = 200_000
    critic_max_grad_norm = 1.0
    updates_per_step = 0.5
    recent_updates_per_step = 0.25
    success_updates_per_step = 0.25

    presets: ClassVar = {
        "Pendulum-v1": td3.TD3Recipe.presets["Pendulum-v1"] | {"noise_decay_steps": 10_000},
        "MountainCarContinuous-v0": {
            "steps": 50_000,
            "hidden_sizes": (64, 64),
            "batch_size": 128,
            "lr": 1e-3,
            "warmup_steps": 0,
            "normalize": True,
            "exploration_noise": 0.5,
            "noise_decay_steps": 50_000,
        },
    }
