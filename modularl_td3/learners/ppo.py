"""The update of PPO, on TorchRL's loss and advantage estimator."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.distributions import Categorical
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from modularl_td3.columns import Columns, flat
from modularl_td3.learners.base import Learner, Results
from modularl_td3.learners.optimizers import Adam
from modularl_td3.objectives.functional import evaluating


class TraceablePPOLoss(ClipPPOLoss):
    """TorchRL asks on the host whether the entropy is finite. A categorical one always is."""

    def _get_entropy(self, dist: Categorical, adv_shape: torch.Size) -> Tensor:
        return dist.entropy().unsqueeze(-1)


class PPOLearner(Learner):
    """Passes `epochs` times over each collected batch, in shuffled minibatches of one size."""

    def __init__(
        self,
        actor: Any,
        critic: Any,
        *,
        gamma: float,
        gae_lambda: float,
        clip_epsilon: float,
        entropy_weight: float,
        epochs: int,
        actor_lr: Any,
        critic_lr: Any,
        batch_size: int,
        compile: bool,
        **adam: Any,
    ) -> None:
        loss = TraceablePPOLoss(
            actor,
            critic,
            clip_epsilon=clip_epsilon,
            entropy_coeff=entropy_weight,
            loss_critic_type="l2",
            normalize_advantage=True,
            log_explained_variance=False,
            functional=False,
        )
        advantage = GAE(
            gamma=gamma,
            lmbda=gae_lambda,
            value_network=None,
            vectorized=False,
            device=next(actor.parameters()).device,
        )
        sides = {
            "actor": Adam(lambda: list(actor.parameters()), lr=actor_lr, **adam),
            "critic": Adam(lambda: list(critic.parameters()), lr=critic_lr, **adam),
        }
        super().__init__(loss, sides, batch_size=batch_size, compile=compile)
        self.epochs = epochs
        self._advantage = advantage
        self._step = self._capture(self._train, "PPO update")

    @torch.no_grad()
    def with_advantages(self, batch: TensorDictBase) -> TensorDictBase:
        """Return a copy of an [env, time] batch that has "advantage" and "value_target"."""
        batch, critic = batch.copy(), self.loss.critic_network
        with evaluating(critic):  # here, because `GAE` would read its inputs on the host first
            critic(batch)
            critic(batch["next"])
        return self._advantage(batch)

    def learn_from_rollout(self, batch: TensorDictBase) -> TensorDict:
        rows = flat(self.with_advantages(batch).reshape(-1).exclude("next"))
        minibatches = batch.numel() // self.batch_size
        with self._repeating():
            for _ in range(self.epochs):
                order = torch.randperm(batch.numel(), device=batch.device)
                for index in order.split(self.batch_size)[:minibatches]:
                    self._begin_update()
                    self._run(
                        self._step, {k: row.index_select(0, index) for k, row in rows.items()}
                    )
                    self.critic_updates += 1
        return self._metrics()

    @torch.enable_grad()
    def _train(self, batch: Columns) -> Results:
        losses = self.loss(self._as_batch(batch))
        loss_actor = losses["loss_objective"] + losses["loss_entropy"]
        self._optimizers["actor"].minimize(loss_actor)
        self._optimizers["critic"].minimize(losses["loss_critic"])
        return {
            "loss_actor": loss_actor.detach(),
            "loss_critic": losses["loss_critic"].detach(),
            "entropy": losses["entropy"],
        }
