"""What recipes with a replay buffer share. Torch is imported inside the methods."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from modularl_td3 import defaults
from modularl_td3.recipes.base import Recipe, Unused
from modularl_td3.settings.data import DataSettings
from modularl_td3.settings.declaration import setting
from modularl_td3.settings.plant import PlantSettings
from modularl_td3.settings.replay import ReplaySettings

if TYPE_CHECKING:
    from tensordict.nn import TensorDictModule
    from torch import nn
    from torchrl.data import TensorSpec

    from modularl_td3.learners.keepers import PolicyKeeper
    from modularl_td3.learners.pruning import ActorPruner
    from modularl_td3.replay.pipeline import Transform

# What each setting amounts to in an offline run. None: it does not matter.
WITHOUT_COLLECTING = {
    "num_envs": 1,
    "workers": 0,
    "ray_address": None,
    "backend": None,
    "buffer_size": None,
    "prefill": None,
    "realtime": False,
    "controller": None,
    "applied_action": None,
    "drop_time_outs": False,
    "warmup_steps": 0,
    "updates_per_step": 1,
    "update_every": 1,
    "recent_updates_per_step": 0,
    "success_updates_per_step": 0,
}
WITHOUT_AN_ENV = {
    "eval_every": 0,
    "eval_episodes": None,
    "eval_envs": None,
    "stop_at_return": None,
    "env_kwargs": None,
    "action_limit": None,
}


class OffPolicyRecipe(PlantSettings, DataSettings, ReplaySettings, Recipe, section="Algorithm"):
    """A `Recipe` whose learner draws from a replay buffer, after a warm-up of random actions.

    A subclass writes `make_learner`, and gets n-step returns, priorities, hindsight, the recent and
    success buffers, and offline training, of which `self.offline` tells it.

    >>> import modularl_td3 as td3
    >>> from torchrl.objectives import DDPGLoss
    >>> class Plain(td3.OffPolicyRecipe):
    ...     def make_learner(self, actor, architecture, action_spec):
    ...         loss = DDPGLoss(actor, self.make_critic(architecture))
    ...         loss.make_value_estimator(gamma=self.gamma)
    ...         return td3.Learner(loss, batch_size=self.batch_size, compile=self.compile)
    ...
    ...     def make_exploration(self, action_spec):
    ...         return td3.GaussianNoise(action_spec)
    """

    tau: float = setting(
        defaults.TAU,
        "fraction of the way that a soft update moves the target networks",
        positive=True,
        most=1,
    )

    def derived(self, num_envs: int) -> dict[str, Any]:
        return super().derived(num_envs) | {
            "priority_alpha": 0.4 if self.replay == "lap" else 0.6,
            "held_out": 0.05 if self.env is None else 0.0,
        }

    def unused(self) -> dict[str, Unused]:
        if not self.offline:
            unused = super().unused()
            if self.discrete:
                continuous = Unused(None, "recipe", "for continuous actions")
                unused |= dict.fromkeys(("controller", "applied_action"), continuous)
            elif self.controller is not None:
                unused.pop("anchor_updates", None)
            return unused
        unused = {name: Unused(to, "offline", "false") for name, to in WITHOUT_COLLECTING.items()}
        if self.eval_every == 0:
            unused["stop_at_return"] = Unused(None, "eval_every", "above 0")
        if self.env is None:
            unused |= {name: Unused(to, "env", "given") for name, to in WITHOUT_AN_ENV.items()}
        return super().unused() | unused

    def replay_transforms(self, usual: list[Transform]) -> list[Transform]:
        """Return the transforms that steps pass on their way into the replay buffers.

        `usual` are those that the settings ask for. Each takes and returns an [env, time] batch.

        >>> import modularl_td3 as td3
        >>> def clip(steps):
        ...     return steps.set(("next", "reward"), steps["next", "reward"].clamp(-1, 1))
        >>> class Clipped(td3.TD3Recipe):
        ...     def replay_transforms(self, usual):
        ...         return [clip, *usual]
        """
        return usual

    def make_exploration(self, action_spec: TensorSpec) -> nn.Module | None:
        """Return the module that perturbs collected actions, or None if the actor samples them."""
        return None

    def make_keeper(self, actor: TensorDictModule) -> PolicyKeeper:
        """Return what holds the policy to evaluate and save. By default that is the actor."""
        from modularl_td3.learners.keepers import PolicyKeeper

        return PolicyKeeper(actor)

    def make_pruner(self, learner: Any) -> ActorPruner | None:
        """Return the pruner to step after each batch, if any."""
        return None
