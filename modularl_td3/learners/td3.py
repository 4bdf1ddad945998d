"""The update of TD3: the critics every time, the actor and the targets after a delay."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from modularl_td3 import checks
from modularl_td3.columns import Columns
from modularl_td3.errors import InputError
from modularl_td3.learners.base import ReplayLearner, Results
from modularl_td3.learners.optimizers import BETAS, EPSILON, Adam, LearningRate, UserOptimizer
from modularl_td3.objectives.soft_update import SoftUpdate
from modularl_td3.objectives.td3 import TD3Loss

DEFAULT_LR = 3e-4


class TD3Learner(ReplayLearner):
    """Trains the networks of a `TD3Loss` with Adam, in two compiled steps.

    Args:
        lr: the learning rate, or a function that gives it for a count of critic updates.
        actor_lr, critic_lr: replace `lr` for one side.
        tau: how far the targets move.
        policy_delay: the actor and the targets move on every `policy_delay`-th critic update.
        batch_size: the size of the batches that `learn` draws.
        actor_max_grad_norm, critic_max_grad_norm: limits for the norm of each side's gradient.
        actor_weight_decay, critic_weight_decay: added to the gradient as in Adam or, with
            `decoupled_weight_decay`, applied to the weights as in AdamW.
        autocast: a dtype, such as `torch.bfloat16`, to run the networks in.
        optimizers: your own (actor, critic) optimisers in place of Adam. Needs `compile=False`.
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
        compile: bool = True,
    ) -> None:
        if not isinstance(loss, TD3Loss):
            raise InputError(f"loss is a {type(loss)}. Import TD3Loss from modularl_td3.")
        if loss.reduction == "none":
            raise InputError("The loss has reduction='none', but a learner needs 'mean' or 'sum'.")
        self._actor: Adam | UserOptimizer
        self._critic: Adam | UserOptimizer
        if optimizers is None:
            adam = partial(
                Adam, betas=betas, eps=eps, decoupled_weight_decay=decoupled_weight_decay
            )
            self._actor = adam(
                loss.actor_parameters,
                lr=lr if actor_lr is None else actor_lr,
                max_grad_norm=actor_max_grad_norm,
                weight_decay=actor_weight_decay,
            )
            self._critic = adam(
                loss.critic_parameters,
                lr=lr if critic_lr is None else critic_lr,
                max_grad_norm=critic_max_grad_norm,
                weight_decay=critic_weight_decay,
            )
        else:
            rates = (lr != DEFAULT_LR, actor_lr is not None, critic_lr is not None)
            decays = (actor_weight_decay, critic_weight_decay, decoupled_weight_decay)
            if any((compile, *rates, *decays, actor_max_grad_norm, critic_max_grad_norm)):
                raise InputError(
                    "Your own optimizers need compile=False, and take the place of the learning "
                    "rates, gradient limits and weight decays. Leave those out."
                )
            self._actor, self._critic = map(UserOptimizer, optimizers)

        sides = {"actor": self._actor, "critic": self._critic}
        super().__init__(loss, sides, batch_size=batch_size, compile=compile)
        self.policy_delay = checks.count("policy_delay", policy_delay, least=1)
        has_targets = loss.delay_actor or loss.delay_qvalue
        self._targets = SoftUpdate(loss, tau=tau) if has_targets else None
        self._autocast = autocast
        self._critic_step = self._capture(self._train_critics, "critic update")
        self._actor_step = self._capture(self._train_actor, "actor update")

    def _update(self, batch: Columns) -> Tensor:
        self._begin_update()
        squared_error = self._run(self._critic_step, batch)["td_error"]
        self.critic_updates += 1
        if self.critic_updates % self.policy_delay == 0:
            self._run(self._actor_step, batch)
        return squared_error

    @torch.enable_grad()
    def _train_critics(self, batch: Columns) -> Results:
        with self._precision():
            loss, about = self.loss.value_loss(self._as_batch(batch))
        self._critic.minimize(loss)
        return {
            "td_error": about["td_error"],
            "loss_qvalue": loss.detach(),
            "q_value": about["pred_value"].mean(),
            "target_value": about["target_value"].mean(),
            **_scalars(about),
        }

    @torch.enable_grad()
    def _train_actor(self, batch: Columns) -> Results:
        with self._precision():
            loss, about = self.loss.actor_loss(self._as_batch(batch))
        self._actor.minimize(loss)
        if self._targets is not None:
            self._targets.step()
        return {"loss_actor": loss.detach(), **_scalars(about)}

    def _precision(self) -> AbstractContextManager:
        if self._autocast is None:
            return nullcontext()
        device = self.loss.min_action.device
        # Cached casts would outlive the weights' update.
        return torch.autocast(device.type, self._autocast, cache_enabled=False)


def _scalars(about: dict[str, Tensor]) -> Results:
    return {name: value.detach() for name, value in about.items() if not value.ndim}
