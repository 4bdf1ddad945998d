"""The update of TD3: the critics every time, the actor and the targets after a delay."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from modularl_td3 import checks, defaults
from modularl_td3.errors import InputError
from modularl_td3.learners.learner import Learner
from modularl_td3.learners.options import phases_of, with_options
from modularl_td3.objectives.phase import LearningRate, Phase
from modularl_td3.objectives.td3 import TD3Loss


def _rate_of(side: str) -> property:
    return property(
        lambda self: self._optimizers()[side].lr_schedule,
        lambda self, lr: self._optimizers()[side].set_lr(lr),
    )


def _limit_of(side: str) -> property:
    return property(
        lambda self: self._optimizers()[side].limit.item() or None,
        lambda self, limit: self._optimizers()[side].clip(limit),
    )


class TD3Learner(Learner):
    """Trains the networks of a `TD3Loss` in two phases: the critics, and after a delay the actor.

    An argument that is given must agree with what the loss declares in its `phases`.
    The rates, `tau`, `policy_delay`, `batch_size` and the gradient limits may be assigned to.

    Args:
        phases: in place of `loss.phases()`. They include "critic" and "actor".
        lr: the learning rate, by default 3e-4, or a function of the count of critic updates.
        actor_lr, critic_lr: replace `lr` for one side.
        betas, eps: Adam's constants, by default PyTorch's.
        tau: the fraction of the way that a soft update moves the target networks.
        policy_delay: the actor and the targets move on every `policy_delay`-th critic update:
            by default every second.
        batch_size: the size of the batches that `learn` draws.
        actor_max_grad_norm, critic_max_grad_norm: limits for the norm of each side's gradient.
        actor_weight_decay, critic_weight_decay: added to the gradient as in Adam or, with
            `decoupled_weight_decay`, applied to the weights as in AdamW.
        autocast: a dtype, such as `torch.bfloat16`, to run the networks in.
        optimizers: your own (actor, critic) optimisers in place of Adam.
        schedulers: theirs, or None for one. Each is stepped after its optimiser, and saved.
        compile: False runs plain eager PyTorch.

    >>> from tensordict import TensorDict
    >>> from torchrl.modules import MLP, Actor, ValueOperator
    >>> critic = ValueOperator(MLP(4, 1), in_keys=["observation", "action"])
    >>> learner = TD3Learner(TD3Loss(Actor(MLP(3, 1)), critic, bounds=(-2, 2)), compile=False)
    >>> state, ones = torch.randn(8, 3), torch.ones(8, 1)
    >>> after = {"observation": state + 1, "reward": ones, "terminated": ones.bool()}
    >>> batch = TensorDict(observation=state, action=ones, next=after, batch_size=[8])
    >>> ["loss_actor" in learner.update(batch) for _ in range(4)]
    [False, True, False, True]
    """

    _fixed = (
        *Learner._fixed,
        *("actor_weight_decay", "critic_weight_decay", "optimizers", "schedulers"),
    )
    actor_lr, critic_lr = _rate_of("actor"), _rate_of("critic")
    actor_max_grad_norm, critic_max_grad_norm = _limit_of("actor"), _limit_of("critic")

    def __init__(
        self,
        loss: TD3Loss,
        *,
        phases: Iterable[Phase] | None = None,
        lr: LearningRate | None = None,
        actor_lr: LearningRate | None = None,
        critic_lr: LearningRate | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        tau: float = defaults.TAU,
        policy_delay: int | None = None,
        batch_size: int = defaults.BATCH_SIZE,
        actor_max_grad_norm: float | None = None,
        critic_max_grad_norm: float | None = None,
        actor_weight_decay: float | None = None,
        critic_weight_decay: float | None = None,
        decoupled_weight_decay: bool | None = None,
        autocast: torch.dtype | None = None,
        optimizers: tuple[Optimizer, Optimizer] | None = None,
        schedulers: tuple[Any, Any] = (None, None),
        compile: bool = True,
    ) -> None:
        if not isinstance(loss, TD3Loss):
            raise InputError(
                f"loss is a {type(loss)}. Import TD3Loss from modularl_td3, or use Learner."
            )
        if loss.reduction == "none":
            raise InputError("The loss has reduction='none', but a learner needs 'mean' or 'sum'.")
        phases = phases_of(loss, phases)
        if missing := {"actor", "critic"} - {phase.name for phase in phases}:
            raise InputError(f"The loss has no phase named {missing.pop()!r}. Use Learner for it.")

        def sides(actor: Any, critic: Any) -> dict[str, Any]:
            return {"actor": actor, "critic": critic}

        if policy_delay is not None:
            checks.count("policy_delay", policy_delay, least=1)
        phases = with_options(phases, every={"actor": policy_delay}, lr=sides(actor_lr, critic_lr))
        super().__init__(
            loss,
            phases=phases,
            lr=lr,
            betas=betas,
            eps=eps,
            max_grad_norm=sides(actor_max_grad_norm, critic_max_grad_norm),
            weight_decay=sides(actor_weight_decay, critic_weight_decay),
            decoupled_weight_decay=decoupled_weight_decay,
            optimizer=sides(*optimizers or (None, None)),
            scheduler=sides(*schedulers),
            tau=tau,
            batch_size=batch_size,
            autocast=autocast,
            compile=compile,
        )

    @property
    def policy_delay(self) -> int:
        return self._runners["actor"].every

    @policy_delay.setter
    def policy_delay(self, delay: int) -> None:
        self._runners["actor"].every = checks.count("policy_delay", delay, least=1)
