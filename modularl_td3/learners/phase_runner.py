"""Runs a `Phase`: its objective, its optimiser and what follows, as one captured step."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase, unravel_key
from torch import Tensor, nn

from modularl_td3 import checks, defaults
from modularl_td3.capture import Captured
from modularl_td3.columns import Columns, Key
from modularl_td3.errors import InputError
from modularl_td3.learners.adam import Adam
from modularl_td3.learners.optimizer import PhaseOptimizer
from modularl_td3.learners.user_optimizer import UserOptimizer
from modularl_td3.objectives.phase import LearningRate, Outcome, Phase
from modularl_td3.objectives.soft_update import SoftUpdate
from modularl_td3.objectives.support.functional import layers_of
from modularl_td3.objectives.support.recurrence import unrolling
from modularl_td3.objectives.support.sharing import one_call
from modularl_td3.replay.layout import Layout

PRIORITY = "priority"  # among a step's results, whose other key is a `StepSummary`
FOR_ADAM = ("weights", "lr", "betas", "eps", "weight_decay", "decoupled_weight_decay")


class StepSummary(NamedTuple):
    """Names the metrics, which are one vector: each result costs as much as a small kernel."""

    metrics: tuple[str, ...]
    weights: tuple[int, ...]  # the ids of those that the step moved


class PhaseRunner:
    def __init__(
        self,
        phase: Phase,
        loss: nn.Module,
        targets: SoftUpdate | None,
        *,
        lr: LearningRate | None,
        autocast: torch.dtype | None,
        compile: bool,
    ) -> None:
        self.phase, self._loss, self._autocast = phase, loss, autocast
        self.every = checks.count("every", phase.every, least=1)
        self.optimizer = _make_optimizer(phase, lr)
        self._targets = targets if phase.moves_targets else None
        name = f"{phase.name} update"
        if phase.optimizer is not None:
            name += f" with {type(phase.optimizer).__name__}"
        self.step = Captured(self._train, name=name, enabled=compile)
        self.reached: tuple[int, ...] | None = None  # as in its last `StepSummary`

    def run(self, columns: Columns, layout: Layout, count: int) -> dict[Any, Tensor]:
        """Take the step of the update that follows `count` others."""
        if self.optimizer is None:
            return self.step(columns, layout)
        with self.optimizer.stepping(count, traced=self.step.enabled):
            results = self.step(columns, layout)
        self.reached = next(iter(results)).weights
        return results

    @torch.enable_grad()
    def _train(self, columns: Columns, layout: Layout) -> dict[Key, Tensor]:
        results = {}
        if self.phase.objective is not None:
            batch = layout.build(columns, device=next(iter(columns.values())).device)
            with one_call():
                results = self._minimize(self.phase.objective, batch)
        with torch.no_grad():
            if self._targets is not None:
                self._targets.step()
            if self.phase.after is not None:
                self.phase.after()
        return results

    def _minimize(self, objective: Callable, batch: TensorDictBase) -> dict[Key, Tensor]:
        assert self.optimizer is not None
        key = loss_key(self._loss, "priority", "td_error")
        stored = batch.get(key, None)
        with unrolling(layers_of(self._loss)), self._precision(batch.device):
            loss, metadata = _loss_and_metrics(objective(batch), self.phase.name)
        scalars = _scalars(metadata, loss)
        values = torch.stack(list(scalars.values()))  # now, as one may be a weight
        moved = tuple(map(id, self.optimizer.minimize(loss)))
        results: dict[Any, Tensor] = {StepSummary(tuple(scalars), moved): values}
        if (priority := batch.get(key, None)) is not stored:
            results[PRIORITY] = priority.detach()
        return results

    def _precision(self, device: torch.device) -> AbstractContextManager:
        if self._autocast is None:
            return nullcontext()
        # Cached casts would outlive the weights' update.
        return torch.autocast(device.type, self._autocast, cache_enabled=False)


def loss_key(loss: nn.Module, name: str, default: Key) -> Key:
    return unravel_key(getattr(getattr(loss, "tensor_keys", None), name, default))


def _make_optimizer(phase: Phase, lr: LearningRate | None) -> PhaseOptimizer | None:
    def refuse(names: tuple[str, ...], reason: str) -> None:
        values = {name: getattr(phase, name) for name in names}
        if given := [
            k for k, v in values.items() if v is not None and (v != 0 or k in ("lr", "eps"))
        ]:
            raise InputError(f"The phase {phase.name!r} {reason}, so leave {given[0]} out.")

    if phase.objective is None:
        refuse((*FOR_ADAM, "optimizer", "scheduler", "max_grad_norm"), "has no objective")
        return None
    if phase.optimizer is not None:
        refuse(FOR_ADAM, "has an optimizer of your own")
        return UserOptimizer(phase)
    refuse(("scheduler",), "uses the built-in Adam, whose lr may be a function")
    if phase.weights is None:
        raise InputError(f"The phase {phase.name!r} needs weights to train, or an optimizer.")
    return Adam(phase, next(rate for rate in (phase.lr, lr, defaults.LR) if rate is not None))


def _scalars(metadata: dict[str, Any], loss: Tensor) -> dict[str, Tensor]:
    dtype, scalars = torch.promote_types(loss.dtype, torch.float32), {}
    for name, value in metadata.items():
        if isinstance(value, int | float):
            value = loss.new_full((), value, dtype=dtype)
        if isinstance(value, Tensor) and (not value.ndim or value is loss):
            scalars[name] = value.detach().to(loss.device, dtype).view(())
    return scalars or {"loss": loss.detach().to(dtype).view(())}


def _loss_and_metrics(outcome: Outcome, name: str) -> tuple[Tensor, dict[str, Any]]:
    if isinstance(outcome, Mapping):
        metadata = dict(outcome.items())
        terms = {key: term for key, term in metadata.items() if key.startswith("loss")}
        if not terms:
            raise InputError(
                f"The phase {name!r} gave {list(metadata)}. Name what it should minimise 'loss…'."
            )
    else:
        loss, metrics = outcome if isinstance(outcome, tuple) else (outcome, {})
        metadata, terms = dict(metrics.items()), {f"loss_{name}": loss}
        if not any(value is loss for value in metadata.values()):
            metadata = terms | metadata
    for key, term in terms.items():
        if not isinstance(term, Tensor) or term.numel() != 1:
            found = f"has shape {list(term.shape)}" if torch.is_tensor(term) else f"is {term!r}"
            raise InputError(
                f"{key} {found}, but a learner needs a scalar tensor. Use reduction='mean'."
            )
    first, *others = terms.values()
    return sum(others, first), metadata
