"""What the loop does with a collected batch: store it and replay, or learn from it at once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.data import TensorSpec

from modularl_td3.errors import InputError
from modularl_td3.learners.base import Learner, ReplayLearner
from modularl_td3.learners.ppo import PPOLearner
from modularl_td3.learners.pruning import ActorPruner
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.exploration import RandomWarmup
from modularl_td3.modules.history import HistoryWindow
from modularl_td3.policies.loading import ActorFactory
from modularl_td3.replay.memories import Memories


class Algorithm(ABC):
    """A learner, the network that `actor` built for it to train, and the policy that collects."""

    def __init__(
        self,
        actor: ActorFactory,
        architecture: Architecture,
        network: nn.Module,
        learner: Learner,
        exploration: Sequence[nn.Module] = (),
    ) -> None:
        self.actor, self.architecture, self.network = actor, architecture, network
        self.learner = learner
        self._windows = [HistoryWindow(architecture)] if architecture.history else []
        self.acting_policy = TensorDictSequential(*self._windows, network, *exploration)

    def learn(self, batch: TensorDictBase, step: int) -> list[TensorDictBase]:
        """Take the [env, time] batch that brought the run to `step`. Return the metrics."""
        for window in self._windows:
            window.add_next(batch)
        return self._learn(batch, step)

    def cut(self, num_envs: int) -> None:  # noqa: B027
        """Note that every episode was cut off after the last batch."""

    def status(self) -> dict[str, float]:
        """Return the metrics that are no means. This may read the host."""
        return {"updates": self.learner.critic_updates}

    def state_dict(self) -> dict[str, Any]:
        return {"architecture": self.architecture.to_json(), "learner": self.learner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = Architecture.from_json(state["architecture"])
        if saved != self.architecture:
            name = next(
                key
                for key, value in vars(self.architecture).items()
                if value != getattr(saved, key)
            )
            raise InputError(
                f"The environment now has {name} {getattr(self.architecture, name)}, but the run "
                f"was trained with {getattr(saved, name)}. Put that back, or start a new run."
            )
        self.learner.load_state_dict(state["learner"])

    @abstractmethod
    def _learn(self, batch: TensorDictBase, step: int) -> list[TensorDictBase]: ...


class OnPolicy(Algorithm):
    learner: PPOLearner

    def _learn(self, batch: TensorDictBase, step: int) -> list[TensorDictBase]:
        return [self.learner.learn_from_rollout(batch)]


class OffPolicy(Algorithm):
    learner: ReplayLearner

    def __init__(
        self,
        actor: ActorFactory,
        architecture: Architecture,
        network: nn.Module,
        learner: ReplayLearner,
        memories: Memories,
        *,
        noise: nn.Module,
        action_spec: TensorSpec,
        warmup_steps: int,
        pruner: ActorPruner | None = None,
    ) -> None:
        warmup = RandomWarmup(action_spec, steps=warmup_steps)
        super().__init__(actor, architecture, network, learner, [noise, warmup])
        self.memories = memories
        self.warmup_steps = warmup_steps
        self._pruner = pruner

    def cut(self, num_envs: int) -> None:
        self.memories.cut(num_envs)

    def status(self) -> dict[str, float]:
        return super().status() | ({"sparsity": self._pruner.sparsity} if self._pruner else {})

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"memories": self.memories.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.memories.load_state_dict(state["memories"])

    def _learn(self, batch: TensorDictBase, step: int) -> list[TensorDictBase]:
        self.memories.store(batch)
        start, end = (max(0, at - self.warmup_steps) for at in (step - batch.numel(), step))
        metrics = [self.learner.learn(*due) for due in self.memories.due(start, end)]
        if self._pruner:
            self._pruner.step(step)
        return metrics
