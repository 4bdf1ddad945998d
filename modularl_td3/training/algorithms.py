"""What the loop learns from: each collected batch, a replay of them, or a replay of a log."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn

from modularl_td3.columns import flat
from modularl_td3.datasets.summary import LogSummary
from modularl_td3.errors import InputError
from modularl_td3.learners.keepers import PolicyKeeper
from modularl_td3.learners.pruning import ActorPruner
from modularl_td3.modules.architecture import Architecture
from modularl_td3.objectives.soft_update import SoftUpdate, target_names
from modularl_td3.policies.discrete import Offsets
from modularl_td3.policies.loading import ActorFactory
from modularl_td3.replay.pipeline import Replay
from modularl_td3.warm_start.anchor import Anchor
from modularl_td3.warm_start.imitation import imitate

Scalars = dict[str, Tensor]

# The environment gives these fields of an architecture, and the settings the others.
SPACES = ("observations", "action_shape", "action_low", "action_high", "num_actions")


@dataclass(kw_only=True, eq=False)
class Algorithm(ABC):
    """A learner, and the `network` that `actor` built for it to train."""

    actor: ActorFactory
    architecture: Architecture
    offsets: Offsets  # of the environment's Discrete spaces, for the trained policy
    network: nn.Module
    learner: Any
    keeper: PolicyKeeper  # its `policy` is what is evaluated and saved
    anchor: Anchor | None

    def learn(self, batch: TensorDictBase | None, start: int, step: int) -> list[Scalars]:
        """Learn for the steps from `start` to `step`, which collected `batch`. Return metrics."""
        if self.anchor is not None:
            self.anchor.loosen(self.learner.critic_updates)
        return list(map(by_column, self._learn(batch, start, step)))

    def cut(self, num_envs: int) -> None:  # noqa: B027
        """Note that every episode was cut off after the last batch."""

    def status(self) -> dict[str, float]:
        """Return the metrics that are no means. This may wait for the GPU."""
        return {"updates": self.learner.critic_updates}

    def status_names(self) -> list[str]:
        return ["updates"]

    def review(self, row: dict[str, float]) -> str | None:
        """Return a warning about a row of metrics, if it calls for one."""
        return None

    def state_dict(self) -> dict[str, Any]:
        return {
            "architecture": self.architecture.to_json(),
            "learner": self.learner.state_dict(),
            "learned_buffers": sorted(getattr(self.learner.loss, "learned_buffers", ())),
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

    @abstractmethod
    def _learn(self, batch: Any, start: int, step: int) -> list[TensorDictBase]: ...


class OnPolicy(Algorithm):
    def _learn(self, batch: TensorDictBase, start: int, step: int) -> list[TensorDictBase]:
        return [self.learner.learn_from_rollout(batch)]


@dataclass(kw_only=True, eq=False)
class Replaying(Algorithm):
    replay: Replay
    pruner: ActorPruner | None
    logged_rows: int  # by which the buffer exceeds buffer_size
    log: LogSummary | None  # of the data set among them

    def status(self) -> dict[str, float]:
        return super().status() | ({"sparsity": self.pruner.sparsity} if self.pruner else {})

    def status_names(self) -> list[str]:
        return super().status_names() + ["sparsity"] * bool(self.pruner)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "replay": self.replay.state_dict(),
            "keeper": self.keeper.state_dict(),
            "logged_rows": self.logged_rows,
            **({"log": vars(self.log)} if self.log else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.replay.load_state_dict(state["replay"])
        self.keeper.load_state_dict(state["keeper"])

    def _update(self, start: int, end: int, step: int) -> list[TensorDictBase]:
        """Run the updates that the steps from `start` to `end` have earned."""
        updates = self.learner.critic_updates
        metrics = [self.learner.learn(*due) for due in self.replay.due(start, end)]
        if self.pruner and (start < end or not end):
            self.pruner.step(step)
        self.keeper.learned(self.learner.critic_updates - updates)
        return metrics


@dataclass(kw_only=True, eq=False)
class OffPolicy(Replaying):
    warmup_steps: int
    success_patience: int  # steps after which an empty success buffer is worth a warning
    imitates: bool  # until the actor has taken over from a controller
    first_own_row: int  # of the main buffer, after a log's
    compile: bool
    is_behind: bool = False  # a plant that does not wait is far ahead, so updates are skipped

    def cut(self, num_envs: int) -> None:
        self.replay.cut(num_envs)

    def state_dict(self) -> dict[str, Any]:
        imitation = {"imitates_from": self.first_own_row} if self.imitates else {}
        return super().state_dict() | imitation

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.imitates, self.first_own_row = "imitates_from" in state, state.get("imitates_from", 0)

    def review(self, row: dict[str, float]) -> str | None:
        success = self.replay.success
        if success is None or len(success) or row["step"] < self.success_patience:
            return None
        return (
            "The success buffer is still empty, so its updates are skipped. Unless "
            "success_predicate says otherwise, a step is a success if its reward is above 0. Give "
            "one that fits this task, such as reward == 0 for rewards of -1 and 0."
        )

    def _learn(self, batch: TensorDictBase, start: int, step: int) -> list[TensorDictBase]:
        self.replay.store(batch)
        end = max(0, step - self.warmup_steps)
        # The keeper is not shown random actions.
        earned = self.keeper.release(batch, step) if start >= self.warmup_steps else end
        if self.imitates and step >= self.warmup_steps:
            self._take_over()
        return self._update(end if self.is_behind else end - earned, end, step)

    def _take_over(self) -> None:
        if self.anchor is not None:
            self.anchor.holds = False
        after = next((one.after for one in self.learner.phases if one.name == "actor"), None)
        imitate(
            self.network,
            self.architecture,
            self.replay.main,
            first_row=self.first_own_row,
            after=after,
            compile=self.compile,
        )
        if self.anchor is not None:
            self.anchor.move_to(self.network)
        if target_names(loss := self.learner.loss):  # the critics have not learned yet
            SoftUpdate(loss).init_()
        self.imitates = False


class Offline(Replaying):
    """Collects nothing. Each of its steps is one update."""

    log: LogSummary

    def status(self) -> dict[str, float]:
        errors = self.log.errors(self.keeper.policy, self.learner.loss, self.architecture)
        return super().status() | errors

    def review(self, row: dict[str, float]) -> str | None:
        return self.log.review(row)

    def _learn(self, batch: None, start: int, step: int) -> list[TensorDictBase]:
        return self._update(start, step, step)


def by_column(metrics: TensorDictBase) -> Scalars:
    return {k if isinstance(k, str) else "/".join(k): value for k, value in flat(metrics).items()}
