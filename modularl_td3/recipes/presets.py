"""Settings that make the classic tasks quick. Whatever the user gives wins over them."""

from typing import Any

Values = dict[str, Any]

SMALL: Values = {"hidden_sizes": (64, 64), "batch_size": 128, "lr": 1e-3, "warmup_steps": 1000}
PENDULUM = SMALL | {"steps": 20_000, "gamma": 0.98, "prune_start": 5000, "prune_every": 400}
# A falling rate keeps the last policy from being one that has just slipped.
INVERTED_PENDULUM = SMALL | {"steps": 30_000, "gamma": 0.98, "lr": 2e-3, "lr_decay_updates": 29_000}
CART_POLE_PPO: Values = {
    "steps": 60_000,
    "num_envs": 16,
    "hidden_sizes": (64,),
    "history": 4,
    "history_size": 32,
}
FAST_ON_CPU: Values = {
    "steps": 1_000_000,
    "num_envs": 64,
    "batch_size": 256,
    "hidden_sizes": (64, 64),
    "lr": 1e-3,
}

PRESETS: dict[tuple[str, str], Values] = {
    ("td3", "Pendulum-v1"): PENDULUM,
    ("td3", "PendulumNoVel-v1"): PENDULUM | {"history": 4, "history_size": 32},
    ("td3", "InvertedPendulum-v5"): INVERTED_PENDULUM,
    ("td3-dense", "Pendulum-v1"): PENDULUM
    | {"hidden_sizes": (64,) * 4, "lr_decay_updates": 19_000},
    ("td3-memories", "Pendulum-v1"): PENDULUM | {"noise_decay_steps": 10_000},
    ("td3-memories", "MountainCarContinuous-v0"): SMALL
    | {
        "steps": 50_000,
        "warmup_steps": 0,
        "normalize": True,
        "exploration_noise": 0.5,
        "noise_decay_steps": 50_000,
    },
    ("fast-td3", "Pendulum-v1"): {"steps": 100_000, "gamma": 0.98, "v_min": -600, "v_max": 20},
    ("fast-td3", "InvertedPendulum-v5"): {"steps": 200_000, "v_min": -5, "v_max": 105},
    ("ddpg", "Pendulum-v1"): PENDULUM,
    ("dqn", "CartPole-v1"): SMALL
    | {"steps": 40_000, "updates_per_step": 0.5, "epsilon_decay_steps": 10_000, "n_steps": 5}
    | {"tau": 0.02, "normalize": True, "lr_decay_updates": 20_000},
    ("ppo-transformer", "CartPole-v1"): CART_POLE_PPO,
    ("ppo-transformer", "CartPoleNoVel-v1"): CART_POLE_PPO,
}


def preset_for(recipe: str, env: object, device: str) -> Values:
    own = PRESETS.get((recipe, env), {}) if isinstance(env, str) else {}
    if recipe != "fast-td3":
        return own
    if device.startswith("cpu"):
        return FAST_ON_CPU | own
    # Sixteen times the envs take as many more steps for the same number of updates.
    return own | {"steps": 16 * own["steps"]} if own else {}
