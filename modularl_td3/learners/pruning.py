"""Magnitude pruning of the actor."""

import torch
from torch import Tensor

from modularl_td3 import checks
from modularl_td3.columns import flat
from modularl_td3.errors import InputError
from modularl_td3.learners.adam import Adam
from modularl_td3.learners.td3 import TD3Learner


class ActorPruner:
    """Zeroes the actor's smallest weights, over all its layers together. Biases are left alone.

    One mask serves the actor, its target and Adam's moments. It is part of the learner's state.
    Layers that the actor's loss does not train, such as a shared image encoder, are not counted.

    Args:
        amount: the share of the surviving weights that a round removes.
        final_sparsity, start, every: the schedule that `step` follows. Rounds fall at `start`,
            `start + every`, ... until that share of the weights is zero.

    >>> from torchrl.modules import MLP, Actor, ValueOperator
    >>> from modularl_td3 import TD3Loss
    >>> critic = ValueOperator(MLP(5, 1), in_keys=["observation", "action"])
    >>> pruner = ActorPruner(TD3Learner(TD3Loss(Actor(MLP(4, 1)), critic, bounds=(-2, 2))))
    >>> pruner.prune(0.5), pruner.prune(0.5)
    (0.5, 0.75)
    """

    def __init__(
        self,
        learner: TD3Learner,
        *,
        amount: float = 0.1,
        final_sparsity: float | None = None,
        start: int = 0,
        every: int = 1000,
    ) -> None:
        adam = learner._optimizers()["actor"] if isinstance(learner, TD3Learner) else None
        if not isinstance(adam, Adam):
            raise InputError("ActorPruner needs a TD3Learner that uses its built-in optimisers.")
        self._learner, self._adam = learner, adam
        self.amount = checks.amount("amount", amount, most=1)
        checks.amount("final_sparsity", final_sparsity or 0, most=1)
        self.final_sparsity = final_sparsity
        self.start = checks.count("start", start, least=0)
        self.every = checks.count("every", every, least=1)
        self._scheduled = 0.0
        if not self._prunable():
            raise InputError("The actor has no trainable weight matrix to prune.")
        self._remove(0)  # masks from the start, so that the update is compiled only once

    @property
    def sparsity(self) -> float:
        """The share of the weights that has been pruned."""
        alive = self._alive()
        return 1 - int(alive.sum()) / len(alive)

    def prune(self, amount: float | None = None) -> float:
        """Remove a share of the weights that are still alive, and return the new sparsity."""
        amount = checks.amount("amount", self.amount if amount is None else amount, most=1)
        self._remove(round(amount * int(self._alive().sum())))
        return self.sparsity

    def step(self, count: int | None = None) -> None:
        """Catch up with the schedule at `count`, by default the learner's critic updates."""
        if self.final_sparsity is None:
            raise InputError("This pruner has no schedule. Give it final_sparsity, or call prune.")
        due = self.scheduled_sparsity(self._learner.critic_updates if count is None else count)
        if due != self._scheduled:
            alive = self._alive()
            self._remove(max(0, round(due * len(alive)) - int((~alive).sum())))
            self._scheduled = due

    def scheduled_sparsity(self, count: int) -> float:
        rounds = max(0, (count - self.start) // self.every + 1)
        return min(self.final_sparsity or 0, 1 - (1 - self.amount) ** rounds)

    @torch.no_grad()
    def _remove(self, count: int) -> None:
        prunable, alive = self._prunable(), self._alive()
        magnitudes = torch.cat([weight.abs().flatten() for weight, _ in prunable.values()])
        alive[magnitudes.where(alive, torch.inf).argsort(stable=True)[:count]] = False
        masks = alive.split([weight.numel() for weight, _ in prunable.values()])
        for (index, (weight, target)), mask in zip(prunable.items(), masks, strict=True):
            self._adam.hold_at_zero(index, mask.view_as(weight))
            target.masked_fill_(~mask.view_as(weight), 0)

    def _alive(self) -> Tensor:
        masks = [
            torch.ones_like(weight).bool() if (mask := self._adam.mask(index)) is None else mask
            for index, (weight, _) in self._prunable().items()
        ]
        return torch.cat([mask.flatten() for mask in masks])

    def _prunable(self) -> dict[int, tuple[Tensor, Tensor]]:
        """Return each weight matrix and its target, by its position in the optimiser."""
        loss = self._learner.loss
        loss.follow_networks()
        online = flat(loss.actor_network_params)
        targets = flat(loss.target_actor_network_params) if loss.delay_actor else online
        target_of = {
            id(weight): targets[key]
            for key, weight in online.items()
            if weight.requires_grad
            and weight.ndim > 1
            and "weight" in (key if isinstance(key, str) else key[-1])
        }
        weights = enumerate(self._adam.weights())
        return {i: (w, target_of[id(w)]) for i, w in weights if id(w) in target_of}
