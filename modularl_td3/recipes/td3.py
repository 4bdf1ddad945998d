"""TD3 (Fujimoto, van Hoof and Meger, 2018)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import modularl_td3 as td3
from modularl_td3 import defaults

if TYPE_CHECKING:
    from tensordict.nn import TensorDictModule

SMALL = {"hidden_sizes": (64, 64), "batch_size": 128, "lr": 1e-3, "warmup_steps": 1000}
PENDULUM = SMALL | {"steps": 20_000, "gamma": 0.98, "prune_start": 5000, "prune_every": 400}


class TD3Recipe(td3.ActorCriticRecipe, section="TD3"):
    """The recipe `td3`, with the defaults of the authors' code but a shorter warm-up.

    >>> class Ensemble(td3.TD3Recipe):
    ...     num_critics = 5
    ...     layer_norm = True
    """

    num_critics: int = td3.setting(
        2,
        "number of critics; TD3's target takes the lowest of their values",
        positive=True,
        most=1000,
    )
    policy_delay: int = td3.setting(
        defaults.POLICY_DELAY, "critic updates for each update of the actor", positive=True
    )
    policy_noise: float = td3.setting(
        0.2,
        "standard deviation of the target smoothing noise, as a fraction of half the action range; "
        "0 for none",
    )
    noise_clip: float = td3.setting(
        0.5,
        "clip the target smoothing noise to plus or minus this, as a fraction of half the action "
        "range",
        needs=("policy_noise",),
    )

    presets: ClassVar = {
        "Pendulum-v1": PENDULUM,
        "PendulumNoVel-v1": PENDULUM | {"history": 4, "history_size": 32},
        # A falling rate keeps the last policy from being one that has just slipped.
        "InvertedPendulum-v5": SMALL
        | {"steps": 30_000, "gamma": 0.98, "lr": 2e-3, "lr_decay_updates": 29_000},
    }

    def make_critics(self, architecture: td3.Architecture) -> list[TensorDictModule]:
        return [self.make_critic(architecture) for _ in range(self.num_critics)]

    def smoothing(self) -> dict[str, float]:
        return {"policy_noise": self.policy_noise, "noise_clip": self.noise_clip}

    def learner_arguments(self) -> dict[str, Any]:
        return super().learner_arguments() | {"policy_delay": self.policy_delay}
