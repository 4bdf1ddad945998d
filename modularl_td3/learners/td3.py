"""The update of TD3: the critics every time, the actor and the targets after a delay."""

from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from modularl_td3 import checks
from modularl_td3.errors import InputError
from modularl_td3.learners.learner import DEFAULT_LR, Learner
from modularl_td3.objectives.phase import BETAS, EPSILON, LearningRate, Phase
from modularl_td3.objectives.td3 import TD3Loss


def _rate_of(side: str) -> property:
    return property(
        lambda self: self._descents()[side].lr_schedule,
        lambda self, lr: self._descents()[side].set_lr(lr),
    )


def _limit_of(side: str) -> property:
    return property(
        lambda self: self._descents()[side].limit.item() or None,
        lambda self, limit: self._descents()[side].clip(limit),
    )


class TD3Learner(Learner):
    """Trains the networks of a `TD3Loss` in two phases: the critics, and after a delay the actor.

    What the loss declares in its `phases` holds wherever an argument is left at its default.
    The rates, `tau`, `policy_delay`, `batch_size` and the gradient limits may be assigned to.

    Args:
        lr: the learning rate, or a function that gives it for a count of critic updates.
        actor_lr, critic_lr: replace `lr` for one side.
        betas, eps: Adam's constants.
        tau: the fraction of the way that a soft update moves the target networks.
        policy_delay: the actor and the targets move on every `policy_delay`-th critic update.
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
        *("betas", "eps", "actor_weight_decay", "critic_weight_decay", "decoupled_weight_decay"),
        *("optimizers", "schedulers"),
    )
    actor_lr, critic_lr = _rate_of("actor"), _rate_of("critic")
    actor_max_grad_norm, critic_max_grad_norm = _limit_of("actor"), _limit_of("critic")

    def __init__(
        self,
        loss: TD3Loss,
        *,
        lr: LearningRate = DEFAULT_LR,
        actor_lr: LearningRate | None = None,
        critic_lr: LearningRate | None = None,
        betas: tuple[float, float] = BETAS,
        eps: float = EPSILON,
        tau: float = 0.005,
        policy_delay: int = 2,
        batch_size: int = 256,
        actor_max_grad_norm: float | None = None,
        critic_max_grad_norm: float | None = None,
        actor_weight_decay: float = 0.0,
        critic_weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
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
        if optimizers is not None and lr != DEFAULT_LR:
            raise InputError("Your own optimizers have their own learning rates, so leave lr out.")
        phases = {phase.name: phase for phase in loss.phases()}
        if missing := {"actor", "critic"} - phases.keys():
            raise InputError(f"The loss has no phase named {missing.pop()!r}. Use Learner for it.")

        actor_optimizer, critic_optimizer = optimizers or (None, None)
        phases["actor"] = _with(
            phases["actor"],
            every=checks.count("policy_delay", policy_delay, least=1),
            lr=actor_lr,
            max_grad_norm=actor_max_grad_norm or None,
            weight_decay=actor_weight_decay,
            optimizer=actor_optimizer,
            scheduler=schedulers[0],
        )
        phases["critic"] = _with(
            phases["critic"],
            lr=critic_lr,
            max_grad_norm=critic_max_grad_norm or None,
            weight_decay=critic_weight_decay,
            optimizer=critic_optimizer,
            scheduler=schedulers[1],
        )
        adam = {"betas": betas, "eps": eps, "decoupled_weight_decay": decoupled_weight_decay}
        for name, phase in phases.items():
            if name in ("actor", "critic") or phase.weights is not None:
                phases[name] = _with(phase, **adam)
        options: dict[str, Any] = {"tau": tau, "batch_size": batch_size, "autocast": autocast}
        super().__init__(loss, phases=phases.values(), lr=lr, compile=compile, **options)

    @property
    def policy_delay(self) -> int:
        return self._stages["actor"].every

    @policy_delay.setter
    def policy_delay(self, delay: int) -> None:
        self._stages["actor"].every = checks.count("policy_delay", delay, least=1)


def _with(phase: Phase, **options: Any) -> Phase:
    """An option at its default leaves what the loss declared. Any other must agree with that."""
    usual = vars(Phase("", every=2))
    given = {name: value for name, value in options.items() if value not in (None, usual[name])}
    for name, value in given.items():
        if (declared := getattr(phase, name)) not in (usual[name], value):
            raise InputError(
                f"The loss declares {name}={declared!r} for its {phase.name} phase, but the "
                f"learner is given {value!r}. Set it in one place."
            )
    if "optimizer" in given:
        given["weights"] = None  # it holds its own
    return replace(phase, **given)
