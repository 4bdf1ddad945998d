"""Builds the environment, the algorithm and the collector that some settings ask for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from modularl_td3.collectors.device import DeviceCollector
from modularl_td3.collectors.processes import WorkerCollector
from modularl_td3.collectors.ray_workers import RayWorkerCollector
from modularl_td3.collectors.serving import seed_everything
from modularl_td3.envs.gym import pitfalls
from modularl_td3.envs.gym.adapter import GymnasiumAdapter
from modularl_td3.envs.make import EnvSource, make_env, resolve_device
from modularl_td3.launch.resolve import complete
from modularl_td3.recipes import actor_critic, dqn, ppo
from modularl_td3.recipes.catalog import DQN, PPOTransformer
from modularl_td3.recipes.parts import Task
from modularl_td3.recipes.settings import ActorCriticSettings, Settings
from modularl_td3.settings.import_names import named_function
from modularl_td3.training.algorithms import Algorithm
from modularl_td3.training.loop import Collector


@dataclass(frozen=True)
class Assembly:
    settings: Settings  # with nothing left to derive
    env_source: EnvSource
    task: Task
    algorithm: Algorithm
    collector: Collector


@contextmanager
def assembled(settings: Settings) -> Iterator[Assembly]:
    """Environments and workers end with the block, and PyTorch gets its threads back."""
    source = named_function("env", settings.env)
    device = resolve_device(settings.device)
    assert settings.num_envs is not None
    seed_everything(settings.seed)
    with ExitStack() as cleanup:
        # Workers build their own environments. This one then only shows its specs.
        size, where = (1, "cpu") if settings.workers else (settings.num_envs, device)
        env = make_env(
            source, num_envs=size, device=where, backend=settings.backend, seed=settings.seed
        )
        cleanup.callback(env.close, raise_if_closed=False)
        num_envs = max(settings.num_envs, env.batch_size[0] * (settings.workers or 1))
        settings = complete(settings, num_envs=num_envs, threads=torch.get_num_threads())
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(settings.threads or 1)

        if isinstance(env, GymnasiumAdapter):
            env.set_seed(settings.seed * size)  # rows count up from it; runs must share none
            pitfalls.warn_of_statistics(env)
            if callable(source) and settings.eval_every:
                pitfalls.require_new_instances(env, source)

        task = Task.of(env, settings, device)
        algorithm = _build(settings, task)
        policy = algorithm.acting_policy.to(device)
        options: dict[str, Any] = {
            "frames_per_batch": settings.frames_per_batch,
            "compile": settings.compile,
        }
        collector: Collector
        if settings.workers:
            options |= {"workers": settings.workers, "backend": settings.backend, "device": device}
            options |= {"envs_per_worker": num_envs // settings.workers, "seed": settings.seed}
            if settings.ray_address:
                collector = RayWorkerCollector(
                    source, policy, address=settings.ray_address, **options
                )
            else:
                collector = WorkerCollector(source, policy, **options)
            cleanup.callback(collector.shutdown)
        else:
            collector = DeviceCollector(env, policy, **options)
        yield Assembly(settings, source, task, algorithm, collector)


def _build(settings: Settings, task: Task) -> Algorithm:
    if isinstance(settings, DQN):
        return dqn.build(settings, task)
    if isinstance(settings, PPOTransformer):
        return ppo.build(settings, task)
    assert isinstance(settings, ActorCriticSettings)
    return actor_critic.build(settings, task)
