"""What recipes with a replay buffer share. Torch is imported inside the methods."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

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

    A subclass writes `make_learner`, and gets n-step returns, priorities and the further memories.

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

    tau: float = setting(0.005, "how far a target network moves", positive=True, most=1)
    buffer_size: int | None = setting(1_000_000, "transitions in the main memory", positive=True)
    warmup_steps: int | None = setting(10_000, "steps of random actions before learning starts")
    updates_per_step: float | None = setting(1.0, "critic updates per collected transition")
    update_every: int = setting(1, "steps between bursts of those updates", positive=True)
    n_steps: int = setting(1, "rewards summed before bootstrapping", positive=True)
    drop_time_outs: bool = setting(
        False, "leave out steps cut by a time limit, if a simulator hides where they led"
    )
    replay: str = setting(
        "uniform", "how the main memory is sampled", choices=("uniform", "prioritized", "lap")
    )
    priority_alpha: float | None = setting(
        None,
        "the priorities' exponent (0.6, or 0.4 for lap)",
        needs=("replay", "prioritized", "lap"),
    )
    priority_beta: float = setting(
        0.4, "the importance weights' first exponent", most=1, needs=("replay", "prioritized")
    )
    priority_anneal_updates: int = setting(
        1_000_000, "updates over which it rises to 1", needs=("replay", "prioritized")
    )
    hindsight: int = setting(0, "copies of each step with a goal that was reached later", most=64)
    image_shift: int | None = setting(
        None, "the most pixels that a sampled image is shifted by (its shorter side / 21)"
    )
    recent_updates_per_step: float = setting(0.0, "further updates from the recent memory")
    recent_share: float = setting(
        0.01,
        "its size, as a share of buffer_size",
        positive=True,
        most=1,
        needs=("recent_updates_per_step",),
    )
    success_updates_per_step: float = setting(0.0, "further updates from the success memory")
    success_size: int = setting(
        10_000, "its transitions", positive=True, needs=("success_updates_per_step",)
    )
    success_window: int = setting(
        10, "the steps that a success copies", positive=True, needs=("success_updates_per_step",)
    )
    success_predicate: str | None = setting(
        None,
        "module:function(), from a batch to bools (reward > 0)",
        needs=("success_updates_per_step",),
        takes_objects=True,
    )
    prefill: str | None = setting(
        None, "a torch.save'd dict of transitions to start from", takes_objects=True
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
        from modularl_td3.recipes.memories import read_transitions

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
