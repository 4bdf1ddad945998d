"""The update of PPO, on TorchRL's loss and advantage estimator."""

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.objectives.value import GAE

from modularl_td3 import checks, defaults
from modularl_td3.columns import flat
from modularl_td3.learners.learner import Learner
from modularl_td3.objectives.phase import LearningRate
from modularl_td3.objectives.ppo import PPOLoss
from modularl_td3.objectives.support.functional import evaluating
from modularl_td3.replay.layout import Layout


class PPOLearner(Learner):
    """Passes `epochs` times over each collected batch, in shuffled minibatches of one size.

    Args:
        actor: a `ProbabilisticActor` whose distribution has a finite entropy in closed form.
        critic: writes "state_value".
        gae_lambda: λ of the advantage estimate.
        clip_epsilon: the probability ratio is clipped to 1 ± this.
        entropy_weight: the weight of the entropy bonus.

    The other arguments are those of `Learner` and `Phase`.
    """

    _fixed = (
        *Learner._fixed,
        *("gamma", "gae_lambda", "clip_epsilon", "entropy_weight"),
        *("actor_lr", "critic_lr"),
    )

    def __init__(
        self,
        actor: TensorDictModuleBase,
        critic: TensorDictModuleBase,
        *,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_epsilon: float = 0.2,
        entropy_weight: float = 0.01,
        epochs: int = 10,
        actor_lr: LearningRate | None = None,
        critic_lr: LearningRate | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        max_grad_norm: float | None = None,
        batch_size: int = defaults.BATCH_SIZE,
        compile: bool = True,
    ) -> None:
        loss = PPOLoss(
            actor,
            critic,
            clip_epsilon=clip_epsilon,
            entropy_coeff=entropy_weight,
            loss_critic_type="l2",
            normalize_advantage=True,
            log_explained_variance=False,
            functional=False,
        )
        super().__init__(
            loss,
            lr={"actor": actor_lr, "critic": critic_lr},
            betas=betas,
            eps=eps,
            max_grad_norm=max_grad_norm,
            batch_size=batch_size,
            compile=compile,
        )
        self.epochs = checks.count("epochs", epochs, least=1)
        self._advantage = GAE(
            gamma=gamma,
            lmbda=gae_lambda,
            value_network=None,
            vectorized=False,  # the vectorised form synchronises a GPU
            device=next(actor.parameters()).device,
        )

    @torch.no_grad()
    def with_advantages(self, batch: TensorDictBase) -> TensorDictBase:
        """Return a copy of an [env, time] batch that has "advantage" and "value_target"."""
        batch, critic = batch.copy(), self.loss.critic_network
        with evaluating(critic.modules()):  # here, because `GAE` would synchronise a GPU first
            critic(batch)
            critic(batch["next"])
        return self._advantage(batch)

    def learn_from_rollout(self, batch: TensorDictBase) -> TensorDict:
        """Learn from an [env, time] batch of the present policy, and return the metrics' means."""
        rows = flat(self.with_advantages(batch).reshape(-1).exclude("next"))
        layout = Layout((self.batch_size,))
        minibatches = batch.numel() // self.batch_size
        with self._learning(repeating=True):
            for _ in range(self.epochs):
                order = torch.randperm(batch.numel(), device=batch.device)
                for index in order.split(self.batch_size)[:minibatches]:
                    self._update({k: row.index_select(0, index) for k, row in rows.items()}, layout)
        return self._metrics()
