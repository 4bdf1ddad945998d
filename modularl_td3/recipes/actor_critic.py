"""The wiring of TD3, its variants and DDPG."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from tensordict.nn import TensorDictModule
from torch import nn

from modularl_td3.errors import InputError
from modularl_td3.learners.pruning import ActorPruner
from modularl_td3.learners.td3 import TD3Learner
from modularl_td3.modules.exploration import EpisodeNoise, GaussianNoise, OUNoise
from modularl_td3.modules.networks import make_actor, make_critic
from modularl_td3.objectives.categorical import CategoricalTD3Loss
from modularl_td3.objectives.td3 import TD3Loss
from modularl_td3.recipes.catalog import TD3, FastTD3
from modularl_td3.recipes.parts import Task, learning_rate, make_memories
from modularl_td3.recipes.settings import ActorCriticSettings
from modularl_td3.training.algorithms import OffPolicy


def build(settings: ActorCriticSettings, task: Task) -> OffPolicy:
    if settings.bf16 and task.device.type != "cuda":
        raise InputError(f"bf16 is for CUDA, but device is '{task.device}'. Leave it out.")
    memories = make_memories(settings, task)
    actor = make_actor(task.architecture).to(task.device)
    learner = TD3Learner(
        _loss(settings, task, actor),
        actor_lr=learning_rate(settings, settings.actor_lr),
        critic_lr=learning_rate(settings, settings.critic_lr),
        tau=settings.tau,
        policy_delay=settings.policy_delay if isinstance(settings, TD3) else 1,
        batch_size=settings.batch_size,
        actor_max_grad_norm=settings.actor_max_grad_norm,
        critic_max_grad_norm=settings.critic_max_grad_norm,
        actor_weight_decay=settings.actor_weight_decay,
        critic_weight_decay=settings.critic_weight_decay,
        decoupled_weight_decay=settings.optimizer == "adamw",
        autocast=torch.bfloat16 if settings.bf16 else None,
        compile=settings.compile,
    )
    return OffPolicy(
        make_actor,
        task.architecture,
        actor,
        learner,
        memories,
        noise=_noise(settings, task),
        action_spec=task.action_spec,
        warmup_steps=settings.warmup_steps or 0,
        pruner=_pruner(settings, learner),
    )


def _loss(settings: ActorCriticSettings, task: Task, actor: TensorDictModule) -> TD3Loss:
    def critics(count: int, outputs: int = 1) -> list[TensorDictModule]:
        widths = settings.critic_hidden_sizes or settings.hidden_sizes
        architecture = replace(task.architecture, hidden_sizes=widths)
        return [make_critic(architecture, outputs).to(task.device) for _ in range(count)]

    options: dict[str, Any] = {"action_spec": task.action_spec, "gamma": settings.gamma}
    if settings.replay == "lap":
        options["loss_function"] = "smooth_l1"
    if not isinstance(settings, TD3):
        return TD3Loss(actor, critics(1), policy_noise=0, **options)
    options |= {"policy_noise": settings.policy_noise, "noise_clip": settings.noise_clip}
    if not isinstance(settings, FastTD3):
        return TD3Loss(actor, critics(settings.num_critics), **options)
    if settings.replay == "lap":
        raise InputError("lap needs a Huber loss, which fast-td3 has not. Use replay prioritized.")
    options |= {"atoms": settings.atoms, "v_min": settings.v_min, "v_max": settings.v_max}
    return CategoricalTD3Loss(actor, critics(settings.num_critics, settings.atoms), **options)


def _noise(settings: ActorCriticSettings, task: Task) -> nn.Module:
    sigma = settings.exploration_noise
    if settings.exploration == "per-env":
        if settings.min_noise > sigma:
            raise InputError(
                f"min_noise is {settings.min_noise}, above exploration_noise {sigma}. Lower it."
            )
        return EpisodeNoise(task.action_spec, sigma_min=settings.min_noise, sigma_max=sigma)
    decay: dict[str, Any] = {}
    if settings.noise_decay_steps:
        floor = sigma * settings.noise_floor
        decay = {"final_sigma": floor, "decay_steps": settings.noise_decay_steps}
    if settings.exploration == "ou":
        return OUNoise(task.action_spec, theta=settings.ou_theta, sigma=sigma, **decay)
    return GaussianNoise(task.action_spec, sigma=sigma, **decay)


def _pruner(settings: ActorCriticSettings, learner: TD3Learner) -> ActorPruner | None:
    if not settings.prune_sparsity:
        return None
    pruner = ActorPruner(
        learner,
        amount=settings.prune_amount,
        final_sparsity=settings.prune_sparsity,
        start=settings.prune_start,
        every=settings.prune_every,
    )
    if (reached := pruner.scheduled_sparsity(settings.steps)) < settings.prune_sparsity:
        warnings.warn(
            f"Pruning reaches only {reached:.0%} in {settings.steps:,} steps. "
            "Lower prune_start or prune_every, or train for longer.",
            stacklevel=1,
        )
    return pruner
