"""The recipes, each as the settings that it adds or changes."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from modularl_td3.recipes.settings import ActorCriticSettings, ReplaySettings, Settings
from modularl_td3.settings.declaration import Sizes, setting


@dataclass(frozen=True, kw_only=True)
class TD3(ActorCriticSettings):
    """TD3

    The defaults are those of the authors' code (Fujimoto, van Hoof and Meger, 2018).
    """

    num_critics: int = setting(2, "critics, of which the target takes the lowest", positive=True)
    policy_delay: int = setting(2, "critic updates for each actor update", positive=True)
    policy_noise: float = setting(0.2, "σ of the target smoothing, in half-ranges")
    noise_clip: float = setting(0.5, "its limit, in half-ranges")


@dataclass(frozen=True, kw_only=True)
class TD3Dense(TD3):
    """D2RL (Sinha et al., 2020)."""

    hidden_sizes: Sizes = (256, 256, 256, 256)
    dense: bool = True


@dataclass(frozen=True, kw_only=True)
class TD3Memories(TD3):
    """For sparse rewards."""

    exploration: str = "ou"
    exploration_noise: float = 0.3
    noise_decay_steps: int = 200_000
    critic_max_grad_norm: float = 1.0
    updates_per_step: float | None = 0.5
    recent_updates_per_step: float = 0.25
    success_updates_per_step: float = 0.25


@dataclass(frozen=True, kw_only=True)
class FastTD3(TD3):
    """Categorical critics

    FastTD3 (Seo et al., 2025), sized for a GPU. What it leaves None follows the number of envs.
    """

    atoms: int = setting(101, "returns that a critic gives a probability", least=2)
    v_min: float = setting(-250.0, "the lowest of them", least=-math.inf)
    v_max: float = setting(250.0, "the highest of them", least=-math.inf)

    steps: int = 50_000_000
    num_envs: int | None = 1024
    batch_size: int = 32_768
    hidden_sizes: Sizes = (512, 256, 128)
    normalize: bool = True
    tau: float = 0.1
    buffer_size: int | None = None
    warmup_steps: int | None = None
    updates_per_step: float | None = None
    optimizer: str = "adamw"
    actor_weight_decay: float = 0.1
    critic_weight_decay: float = 0.1
    exploration: str = "per-env"
    exploration_noise: float = 0.4
    policy_noise: float = 0.001

    def derived(self, num_envs: int) -> dict[str, Any]:
        return super().derived(num_envs) | {
            "buffer_size": max(1_000_000, 1024 * num_envs),
            "warmup_steps": 10 * num_envs,
            "updates_per_step": 2 / num_envs,
            "critic_hidden_sizes": tuple(2 * size for size in self.hidden_sizes),
        }


@dataclass(frozen=True, kw_only=True)
class DDPG(ActorCriticSettings):
    """One critic, no smoothing and no delay (Lillicrap et al., 2016)."""

    exploration: str = "ou"
    exploration_noise: float = 0.2
    critic_weight_decay: float = 0.01


@dataclass(frozen=True, kw_only=True)
class DQN(ReplaySettings):
    """DQN"""

    discrete: ClassVar[bool] = True

    double_dqn: bool = setting(True, "let the online network choose the target's action")
    max_grad_norm: float = setting(10.0, "clip each network's gradient to this norm")
    epsilon: float = setting(1.0, "the first chance of a random action", most=1)
    final_epsilon: float = setting(0.05, "the last", most=1)
    epsilon_decay_steps: int = setting(100_000, "steps from the one to the other", positive=True)

    updates_per_step: float | None = 0.25


@dataclass(frozen=True, kw_only=True)
class PPOTransformer(Settings):
    """PPO"""

    discrete: ClassVar[bool] = True

    actor_lr: float | None = setting(3e-4, "the actor's learning rate")
    critic_lr: float | None = setting(1e-3, "the critic's learning rate")
    max_grad_norm: float = setting(0.5, "clip each network's gradient to this norm")
    gae_lambda: float = setting(0.95, "λ of the advantage estimate", most=1)
    clip_epsilon: float = setting(0.2, "how far a probability ratio counts", positive=True)
    entropy_weight: float = setting(0.01, "the weight of the entropy bonus")
    epochs: int = setting(10, "passes over each collected batch", positive=True)

    frames_per_batch: int | None = 2048
    history: int = 8


RECIPES: dict[str, type[Settings]] = {
    "td3": TD3,
    "td3-dense": TD3Dense,
    "td3-memories": TD3Memories,
    "fast-td3": FastTD3,
    "ddpg": DDPG,
    "dqn": DQN,
    "ppo-transformer": PPOTransformer,
}
