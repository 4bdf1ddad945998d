"""The learner inside TorchRL's `Trainer`."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.trainers.trainers import OptimizationStepper

from modularl_td3.errors import InputError
from modularl_td3.internals.torchrl import run_post_loss_hooks
from modularl_td3.learners.td3 import TD3Learner


class TD3Stepper(OptimizationStepper):
    """Runs a `TD3Learner` inside TorchRL's `Trainer`.

    Pass it as `Trainer(optimization_stepper=...)`, and give the trainer no target updater.
    Each step is `learner.update(batch)`. Between the actor's updates its last metrics are repeated,
    and before its first they are NaN, because the trainer expects the same keys every time. The
    trainer's `clip_norm` limits the norm of each side's gradient.
    """

    def __init__(self, learner: TD3Learner) -> None:
        self.learner = learner
        self._limit: float | None = None
        self._latest: dict[str, torch.Tensor] = {}

    def step(self, trainer: Any, sub_batch: TensorDictBase) -> TensorDictBase:
        self._take_limit(trainer)
        metrics = self.learner.update(sub_batch)
        for name in ("loss_actor", "saturated_actions"):
            unknown = torch.full_like(metrics["loss_qvalue"], torch.nan)
            self._latest[name] = metrics.setdefault(name, self._latest.get(name, unknown))
        # In TorchRL's own loop the loss has just written the priorities when these hooks run.
        run_post_loss_hooks(trainer, sub_batch)
        return metrics

    def _take_limit(self, trainer: Any) -> None:
        learner, limit = self.learner, trainer.clip_norm
        if limit is not None and not trainer.clip_grad_norm:
            raise InputError(
                "The trainer has clip_grad_norm=False, but TD3Stepper clips only the norm of a "
                "gradient. Leave that argument out."
            )
        if limit == self._limit:
            return
        if {learner.actor_max_grad_norm, learner.critic_max_grad_norm} - {self._limit, limit, None}:
            raise InputError(
                f"The trainer has clip_norm={limit}, and the learner has other gradient limits. "
                "Set them in one place."
            )
        learner.actor_max_grad_norm = learner.critic_max_grad_norm = self._limit = limit

    def state_dict(self) -> dict[str, Any]:
        return self.learner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.learner.load_state_dict(state_dict)
