"""What the loop does with a collected batch: store it and replay, or learn from it at once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch import Tensor, nn
from torchrl.data import TensorDictReplayBuffer, TensorSpec

from modularl_td3.columns import flat
from modularl_td3.errors import InputError
from modularl_td3.learners.keepers import PolicyKeeper
from modularl_td3.learners.learner import Learner
from modularl_td3.learners.ppo import PPOLearner
from modularl_td3.learners.pruning import ActorPruner
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.exploration import RandomWarmup
from modularl_td3.modules.history import HistoryWindow
from modularl_td3.policies.discrete import Offsets
from modularl_td3.policies.loading import ActorFactory
from modularl_td3.replay.memories import Memories
from modularl_td3.training.anchor import Anchor
from modularl_td3.training.offline import LogSummary

Scalars = dict[str, Tensor]

# The environment gives these fields of an architecture, and the settings the others.
SPACES = ("observations", "action_shape", "action_low", "action_high", "num_actions")
REHEARSED_UPDATES = 4  # enough for the usual delays


class Algorithm(ABC):
    """A learner, the network that `actor` built for it to train, and the policy that collects."""

    replay_buffer: TensorDictReplayBuffer | None = None
    offline = False  # then its batches hold no steps, and only count the updates that are due
    anchor: Anchor | None = None
    offsets: Offsets | None = None  # of the environment's Discrete spaces, for the trained policy
    status_names: tuple[str, ...] = ()  # what `status` has besides the count of updates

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
        self.keeper = PolicyKeeper(network)  # its `policy` is what is evaluated and saved
        self._windows = [HistoryWindow(architecture)] if architecture.kept else []
        self.acting_policy = TensorDictSequential(*self._windows, network, *exploration)

    @property
    def learned_buffers(self) -> list[str]:
        """The loss's own buffers that its critics depend on, such as a scale for the rewards."""
        return sorted(getattr(self.learner.loss, "learned_buffers", ()))

    def learn(self, batch: TensorDictBase, step: int) -> list[Scalars]:
        """Take the [env, time] batch that brought the run to `step`. Return the metrics."""
        if self.anchor is not None:
            self.anchor.loosen(self.learner.critic_updates)
        batch = batch if self.offline else self._with_next_windows(batch)
        return list(map(_by_column, self._learn(batch, step)))

    def rehearse(self, batch: TensorDictBase) -> Scalars:
        """Learn from a batch at once, whatever the schedule."""
        return self.learn(batch, batch.numel())[0]

    def cut(self, num_envs: int) -> None:  # noqa: B027
        """Note that every episode was cut off after the last batch."""

    def status(self) -> dict[str, float]:
        """Return the metrics that are no means. This may wait for the GPU."""
        return {"updates": self.learner.critic_updates}

    def review(self, row: dict[str, float]) -> str | None:
        """Return a warning about a row of metrics, if it calls for one."""
        return None

    def state_dict(self) -> dict[str, Any]:
        return {
            "architecture": self.architecture.to_json(),
            "learner": self.learner.state_dict(),
            "learned_buffers": self.learned_buffers,
            **({} if self.anchor is None else {"anchor": dict(self.anchor.state_dict())}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = Architecture.from_json(state["architecture"])
        for name in SPACES:
            if (now := getattr(self.architecture, name)) != getattr(saved, name):
                raise InputError(
                    f"The environment now has {name} {now}, but the run was trained with "
                    f"{getattr(saved, name)}. Put that back, or start a new run."
                )
        self.learner.load_state_dict(state["learner"])
        if self.anchor is not None:
            self.anchor.load_state_dict(state["anchor"])

    def _with_next_windows(self, batch: TensorDictBase) -> TensorDictBase:
        for window in self._windows:
            window.add_next(batch)
        return batch

    @abstractmethod
    def _learn(self, batch: TensorDictBase, step: int) -> list[TensorDictBase]: ...


class OnPolicy(Algorithm):
    learner: PPOLearner

    def _learn(self, batch: TensorDictBase, step: int) -> list[TensorDictBase]:
        return [self.learner.learn_from_rollout(batch)]


class OffPolicy(Algorithm):
    learner: Learner
    log: LogSummary | None = None  # of the data set in its replay buffer, if any

    def __init__(
        self,
        actor: ActorFactory,
        architecture: Architecture,
        network: nn.Module,
        learner: Learner,
        memories: Memories,
        *,
        noise: nn.Module | None,
        action_spec: TensorSpec,
        warmup_steps: int,
        keeper: PolicyKeeper,
        pruner: ActorPruner | None = None,
    ) -> None:
        warmup = RandomWarmup(action_spec, steps=warmup_steps)
        exploration: list[nn.Module] = [warmup] if noise is None else [noise, warmup]
        super().__init__(actor, architecture, network, learner, exploration)
        self.memories, self.replay_buffer = memories, memories.main
        self.warmup_steps, self._warmup = warmup_steps, warmup
        self.keeper, self._pruner = keeper, pruner
        self.status_names = ("sparsity",) if pruner else ()

    def rehearse(self, batch: TensorDictBase) -> Scalars:
        self.memories.store(self._with_next_windows(batch))
        self.memories.cut(len(batch))  # stores the rows that wait for their n steps
        return _by_column(self.learner.learn(self.memories.main, REHEARSED_UPDATES))

    def cut(self, num_envs: int) -> None:
        self.memories.cut(num_envs)

    def status(self) -> dict[str, float]:
        status = super().status() | ({"sparsity": self._pruner.sparsity} if self._pruner else {})
        if self.log:
            status |= self.log.errors(self.keeper.policy, self.learner.loss, self.architecture)
        return status

    def review(self, row: dict[str, float]) -> str | None:
        return self.log.review(row) if self.log and self.offline else None

    def skip_random_actions(self) -> None:
        """Let the policy act during the warm-up, in which nothing is learned yet."""
        self._warmup.steps.zero_()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "memories": self.memories.state_dict(),
            "keeper": self.keeper.state_dict(),
            **({"log": vars(self.log)} if self.log else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.memories.load_state_dict(state["memories"])
        self.keeper.load_state_dict(state["keeper"])

    def _learn(self, batch: TensorDictBase, step: int) -> list[TensorDictBase]:
        if not self.offline:
            self.memories.store(batch)
        end, updates = max(0, step - self.warmup_steps), self.learner.critic_updates
        # The keeper is not shown random actions.
        earned = self.keeper.release(batch, step) if end >= batch.numel() else end
        metrics = [self.learner.learn(*due) for due in self.memories.due(end - earned, end)]
        if self._pruner and (earned or not end):
            self._pruner.step(step)
        self.keeper.learned(self.learner.critic_updates - updates)
        return metrics


def _by_column(metrics: TensorDictBase) -> Scalars:
    return {k if isinstance(k, str) else "/".join(k): value for k, value in flat(metrics).items()}
