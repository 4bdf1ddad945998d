"""What every recipe has: its groups of settings, and the methods to fill in.

Torch is imported inside the methods, so that settings are listed and checked without it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from modularl_td3.defaults import LinearDecay
from modularl_td3.errors import InputError
from modularl_td3.settings.declaration import Settings, setting
from modularl_td3.settings.network import NetworkSettings
from modularl_td3.settings.optimizer import OptimizerSettings
from modularl_td3.settings.run import RunSettings

if TYPE_CHECKING:
    from tensordict.nn import TensorDictModule
    from torchrl.data import TensorSpec

    from modularl_td3.learners.learner import Learner
    from modularl_td3.modules.architecture import Architecture

BATCH_STEPS = 50  # enough to hide the loop's own cost


class Unused(NamedTuple):
    """Why a setting has no effect in a run, for `Recipe.unused`.

    Attributes:
        value: What the setting amounts to, which the run then takes and a user may also give.
            None if its value does not matter.
        switch, on: Complete the refusal "... has no effect unless `switch` is `on`".
    """

    value: Any
    switch: str
    on: str


class Recipe(Settings, OptimizerSettings, NetworkSettings, RunSettings, section="Algorithm"):
    """An algorithm for `train`: its settings, its presets and its wiring.

    An annotated attribute is a setting, and assigning to an inherited one changes its default.
    The methods are called on an instance that holds a run's values, with every function imported.

    A direct subclass learns from each collected [env, time] batch, which its learner's
    `learn_from_rollout` is given. To learn from a replay buffer, subclass `OffPolicyRecipe`.

    Attributes:
        discrete: Whether it is for discrete actions.
        presets: For an environment's id, values that replace the defaults.
        warm_preset: Values that replace the defaults and the preset in a run with `init_from`,
            such as less exploration.

    >>> import modularl_td3 as td3
    >>> class Wide(td3.TD3Recipe):
    ...     hidden_sizes = (1024, 1024)
    >>> run = td3.train("HalfCheetah-v5", recipe=Wide)  # doctest: +SKIP
    """

    discrete: ClassVar[bool] = False
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    warm_preset: ClassVar[dict[str, Any]] = {}

    gamma: float = setting(0.99, "discount factor", most=1)
    anchor_updates: int = setting(
        10_000,
        "a penalty holds the actor near the policy of init_from or controller, and the allowed "
        "distance doubles in this many updates; 0 for no penalty",
    )
    actor: Callable = setting(
        "modularl_td3:make_actor",
        "the function that builds the actor from an Architecture",
        writes=("action",),
    )
    critic: Callable = setting(
        "modularl_td3:make_critic",
        "the function that builds a critic from an Architecture",
        writes=("state_action_value",),
    )

    def make_learner(
        self, actor: TensorDictModule, architecture: Architecture, action_spec: TensorSpec
    ) -> Learner:
        """Return the `Learner` that trains `actor`, which is on the run's device."""
        raise InputError(
            f"The recipe {self.recipe} has no make_learner(self, actor, architecture, "
            "action_spec). Write one, or subclass a built-in recipe such as TD3Recipe."
        )

    def make_critic(self, architecture: Architecture, **options: Any) -> TensorDictModule:
        """Build a new critic with the `critic` function, on the run's device."""
        return self.critic(architecture.for_critic(), **options).to(self.device)

    def learning_rate(self, first: float | None = None) -> float | Callable[[int], float]:
        """Return `first`, by default `lr`, with the decay that the settings ask for."""
        rate = self.lr if first is None else first
        updates, drop = self.lr_decay_updates, 1 - self.lr_floor
        return LinearDecay(rate, drop, updates) if updates else rate

    def derived(self, num_envs: int) -> dict[str, Any]:
        """Return values for the settings that are left None, once the number of envs is known."""
        batches = math.ceil(num_envs / BATCH_STEPS)
        return {
            "frames_per_batch": BATCH_STEPS,
            "log_every": 1000 * batches,
            "eval_every": 5000 * batches,
            "checkpoint_every": 50_000 * batches,
        }

    @classmethod
    def preset_for(cls, env: str | None, device: str) -> dict[str, Any]:
        """Return the preset for an environment and a device. `env` is None unless it is an id."""
        return cls.presets.get(env or "", {})

    def review(self, row: dict[str, float]) -> str | None:
        """Return a warning about a row of metrics, if it calls for one. A run shows the first."""
        return None

    def unused(self) -> dict[str, Unused]:
        """Return the settings that have no effect in this run. Add yours to `super().unused()`.

        Giving one of them is refused, and settings.toml leaves them out. Where a setting only
        depends on another's value, `setting(needs=...)` says so more briefly.

        >>> import modularl_td3 as td3
        >>> class Curious(td3.TD3Recipe):
        ...     bonus: float = td3.setting(0.1, "weight of the exploration bonus")
        ...
        ...     def unused(self):
        ...         own = {"bonus": td3.Unused(0, "offline", "false")} if self.offline else {}
        ...         return super().unused() | own
        >>> Curious(offline=True).unused()["bonus"].value
        0
        """
        unused = {} if self.init_from else {"anchor_updates": Unused(None, "init_from", "given")}
        if self.discrete:
            unused["anchor_updates"] = Unused(0, "recipe", "for continuous actions")
            unused["balance_action"] = Unused(False, "recipe", "for continuous actions")
            unused["recurrent"] = Unused(None, "recipe", "for continuous actions")
        elif self.recurrent:
            unused["history"] = Unused(0, "recurrent", "left out")
        if self.workers == 0:
            unused["ray_address"] = Unused(None, "workers", "above 0")
        return unused
