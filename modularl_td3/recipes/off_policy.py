"""What recipes with a replay buffer share. Torch is imported inside the methods."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from modularl_td3 import defaults
from modularl_td3.recipes.logged_data import LoggedDataRecipe
from modularl_td3.settings.declaration import setting

if TYPE_CHECKING:
    from tensordict import TensorDictBase
    from tensordict.nn import TensorDictModule
    from torch import nn
    from torchrl.data import TensorSpec

    from modularl_td3.learners.keepers import PolicyKeeper
    from modularl_td3.learners.pruning import ActorPruner
    from modularl_td3.recipes.spaces import Spaces
    from modularl_td3.training.algorithms import OffPolicy


class OffPolicyRecipe(LoggedDataRecipe, section="Replay"):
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
    buffer_size: int | None = setting(
        1_000_000, "capacity of the replay buffer, in transitions", positive=True
    )
    warmup_steps: int | None = setting(
        10_000, "steps collected before learning starts, with random actions or those of init_from"
    )
    updates_per_step: float | None = setting(
        1.0, "critic updates for each collected transition; may be a fraction", most=10_000
    )
    update_every: int = setting(
        1, "steps between bursts of updates; their total stays the same", positive=True
    )
    n_steps: int = setting(
        1,
        "rewards that a target sums before it bootstraps; 1 for one-step targets",
        positive=True,
        most=1000,
    )
    drop_time_outs: bool = setting(
        False,
        "accept a simulator that hides final observations, by leaving out the steps that a time "
        "limit ends",
    )
    replay: str = setting(
        "uniform",
        "how the replay buffer is sampled: uniformly, by TD error with importance weights, or by "
        "loss-adjusted priorities with a Huber loss",
        choices=("uniform", "prioritized", "lap"),
    )
    priority_alpha: float | None = setting(
        None,
        "exponent of the replay priorities, where 0 is uniform; if unset, 0.6, or 0.4 with lap",
        needs=("replay", "prioritized", "lap"),
    )
    priority_beta: float = setting(
        0.4,
        "exponent of the importance weights at the start; 1 corrects fully",
        most=1,
        needs=("replay", "prioritized"),
    )
    priority_anneal_updates: int = setting(
        1_000_000,
        "updates over which priority_beta rises to 1; 0 keeps it constant",
        needs=("replay", "prioritized"),
    )
    hindsight: int = setting(
        0,
        "hindsight experience replay: copies of each transition with a goal that was reached "
        "later; 0 for none",
        most=64,
    )
    image_shift: int | None = setting(
        None,
        "largest random shift of sampled images, in pixels; 0 for none; if unset, 1/21 of the "
        "shorter side",
    )
    recent_updates_per_step: float = setting(
        0.0,
        "extra updates for each collected transition, from the recent buffer, which holds the "
        "newest ones; 0 for none",
        most=10_000,
    )
    recent_share: float = setting(
        0.01,
        "capacity of the recent buffer, as a fraction of buffer_size",
        positive=True,
        most=1,
        needs=("recent_updates_per_step",),
    )
    success_updates_per_step: float = setting(
        0.0,
        "extra updates for each collected transition, from the success buffer, which holds those "
        "that led to a success; 0 for none",
        most=10_000,
    )
    success_size: int = setting(
        10_000,
        "capacity of the success buffer, in transitions",
        positive=True,
        needs=("success_updates_per_step",),
    )
    success_window: int = setting(
        10,
        "steps up to and including a success that enter the success buffer",
        positive=True,
        needs=("success_updates_per_step",),
    )
    success_predicate: str | None = setting(
        None,
        "a function, as module:function(), that says which steps of a batch are successes; if "
        "unset, those with a positive reward",
        needs=("success_updates_per_step",),
        takes_objects=True,
    )
    prefill: str | None = setting(
        None,
        "transitions to put in the replay buffer first: a dict of tensors saved with torch.save",
        takes_objects=True,
    )

    def derived(self, num_envs: int) -> dict[str, Any]:
        return super().derived(num_envs) | {"priority_alpha": 0.4 if self.replay == "lap" else 0.6}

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

    def assemble(self, spaces: Spaces) -> OffPolicy:
        from modularl_td3.recipes.memories import make_memories
        from modularl_td3.training.algorithms import OffPolicy

        memories = make_memories(self, spaces)
        network, learner = self._network_and_learner(spaces)
        return OffPolicy(
            self.actor,
            spaces.architecture,
            network,
            learner,
            memories,
            noise=self.make_exploration(spaces.action_spec),
            action_spec=spaces.action_spec,
            warmup_steps=self.warmup_steps or 0,
            pruner=self.make_pruner(learner),
            keeper=self.make_keeper(network),
        )

    def fill_replay(self, algorithm: OffPolicy, spaces: Spaces) -> TensorDictBase | None:
        from modularl_td3.recipes.prefill import read_transitions

        if self.prefill is None:
            return None
        transitions, spec = read_transitions(self.prefill), spaces.action_spec
        bounds = (0, spec.n - 1) if self.discrete else (spec.low, spec.high)
        algorithm.memories.prefill(transitions, bounds=bounds)
        return transitions

    def why_idle(self) -> str | None:
        if (self.warmup_steps or 0) >= self.steps:
            return f"warmup_steps is {self.warmup_steps:,}, and steps only {self.steps:,}"
        rates = (self.updates_per_step, self.recent_updates_per_step, self.success_updates_per_step)
        return None if any(rates) else "updates_per_step is 0"

    def for_trial(self) -> Self:
        small = replace(super().for_trial(), buffer_size=self.batch_size)
        return replace(small, prefill=None, success_predicate=None, hindsight=0)
