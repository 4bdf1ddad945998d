"""The wiring of PPO."""

from modularl_td3.errors import InputError
from modularl_td3.learners.ppo import PPOLearner
from modularl_td3.modules.networks import make_categorical_actor, make_value_network
from modularl_td3.recipes.catalog import PPOTransformer
from modularl_td3.recipes.parts import Task, learning_rate
from modularl_td3.training.algorithms import OnPolicy


def build(settings: PPOTransformer, task: Task) -> OnPolicy:
    if not 2 <= settings.batch_size <= (settings.frames_per_batch or 0):
        raise InputError(
            f"batch_size is {settings.batch_size:,}, but PPO cuts its batches out of the "
            f"{settings.frames_per_batch:,} frames_per_batch. Choose from 2 up to that."
        )
    actor = make_categorical_actor(task.architecture).to(task.device)
    critic = make_value_network(task.architecture).to(task.device)
    learner = PPOLearner(
        actor,
        critic,
        gamma=settings.gamma,
        gae_lambda=settings.gae_lambda,
        clip_epsilon=settings.clip_epsilon,
        entropy_weight=settings.entropy_weight,
        epochs=settings.epochs,
        actor_lr=learning_rate(settings, settings.actor_lr),
        critic_lr=learning_rate(settings, settings.critic_lr),
        max_grad_norm=settings.max_grad_norm,
        batch_size=settings.batch_size,
        compile=settings.compile,
    )
    return OnPolicy(make_categorical_actor, task.architecture, actor, learner)
