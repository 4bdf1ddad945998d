"""PPO with a history encoder, on TorchRL's loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import modularl_td3 as td3
from modularl_td3 import defaults

if TYPE_CHECKING:
    from tensordict.nn import TensorDictModule
    from torchrl.data import TensorSpec

CART_POLE = {
    "steps": 60_000,
    "num_envs": 16,
    "hidden_sizes": (64,),
    "history": 4,
    "history_size": 32,
}


class PPORecipe(td3.Recipe, section="PPO"):
    """The recipe `ppo-transformer`: PPO for discrete actions, on a history of observations."""

    discrete = True

    actor_lr: float | None = td3.setting(
        defaults.LR, "learning rate of the actor; giving lr replaces this default", splits="lr"
    )
    critic_lr: float | None = td3.setting(
        1e-3, "learning rate of the critic; giving lr replaces this default", splits="lr"
    )
    max_grad_norm: float = td3.setting(
        0.5, "clip each network's gradient to this norm; 0 for no clipping"
    )
    gae_lambda: float = td3.setting(0.95, "lambda of generalised advantage estimation", most=1)
    clip_epsilon: float = td3.setting(
        0.2, "clip the policy's probability ratio to 1 plus or minus this", positive=True
    )
    entropy_weight: float = td3.setting(0.01, "weight of the entropy bonus; 0 for none")
    epochs: int = td3.setting(
        10, "passes over each collected batch of frames_per_batch steps", positive=True, most=10_000
    )

    frames_per_batch: int | None = 2048
    history = 8
    actor: Callable = td3.setting(
        "modularl_td3:make_categorical_actor",
        "the function that builds the actor from an Architecture",
        writes=("action", "action_log_prob"),
    )
    critic: Callable = td3.setting(
        "modularl_td3:make_value_network",
        "the function that builds the value network from an Architecture",
        writes=("state_value",),
    )

    presets: ClassVar = {"CartPole-v1": CART_POLE, "CartPoleNoVel-v1": CART_POLE}

    def make_learner(
        self, actor: TensorDictModule, architecture: td3.Architecture, action_spec: TensorSpec
    ) -> td3.PPOLearner:
        if not 2 <= self.batch_size <= (self.frames_per_batch or 0):
            raise td3.InputError(
                f"batch_size is {self.batch_size:,}, but PPO cuts its batches out of the "
                f"{self.frames_per_batch:,} frames_per_batch. Choose from 2 up to that."
            )
        return td3.PPOLearner(
            actor,
            self.make_critic(architecture),
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            clip_epsilon=self.clip_epsilon,
            entropy_weight=self.entropy_weight,
            epochs=self.epochs,
            actor_lr=self.learning_rate(self.actor_lr),
            critic_lr=self.learning_rate(self.critic_lr),
            betas=self.adam_betas,
            eps=self.adam_eps,
            max_grad_norm=self.max_grad_norm,
            batch_size=self.batch_size,
            compile=self.compile,
        )
