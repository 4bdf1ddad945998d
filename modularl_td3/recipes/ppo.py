"""The wiring of PPO."""

from torch import nn
from torchrl.objectives.value import GAE

from modularl_td3.errors import InputError
from modularl_td3.learners.optimizers import Adam
from modularl_td3.learners.ppo import PPOLearner, TraceablePPOLoss
from modularl_td3.modules.networks import make_categorical_actor, make_value_network
from modularl_td3.recipes.catalog import PPOTransformer
from modularl_td3.recipes.parts import Task, learning_rate
from modularl_td3.training.algorithms import OnPolicy


def build(settings: PPOTransformer, task: Task) -> OnPolicy:
    def adam(network: nn.Module, lr: float | None) -> Adam:
        return Adam(
            lambda: list(network.parameters()),
            lr=learning_rate(settings, lr),
            max_grad_norm=settings.max_grad_norm,
        )

    if not 2 <= settings.batch_size <= (settings.frames_per_batch or 0):
        raise InputError(
            f"batch_size is {settings.batch_size:,}, but PPO cuts its batches out of the "
            f"{settings.frames_per_batch:,} frames_per_batch. Choose from 2 up to that."
        )
    actor = make_categorical_actor(task.architecture).to(task.device)
    critic = make_value_network(task.architecture).to(task.device)
    loss = TraceablePPOLoss(
        actor,
        critic,
        clip_epsilon=settings.clip_epsilon,
        entropy_coeff=settings.entropy_weight,
        loss_critic_type="l2",
        normalize_advantage=True,
        log_explained_variance=False,
        functional=False,
    )
    advantage = GAE(
        gamma=settings.gamma,
        lmbda=settings.gae_lambda,
        value_network=None,
        vectorized=False,  # the vectorised form reads episode lengths on the host
        device=task.device,
    )
    learner = PPOLearner(
        loss,
        advantage,
        actor=adam(actor, settings.actor_lr),
        critic=adam(critic, settings.critic_lr),
        epochs=settings.epochs,
        batch_size=settings.batch_size,
        compile=settings.compile,
    )
    return OnPolicy("categorical_actor", task.architecture, actor, learner)
