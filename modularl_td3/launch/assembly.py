"""Builds the environment, the algorithm and the collector that a recipe asks for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torchrl.envs import EnvBase

from modularl_td3.collectors.device import DeviceCollector
from modularl_td3.collectors.processes import WorkerCollector
from modularl_td3.collectors.ray_workers import RayWorkerCollector
from modularl_td3.collectors.serving import seed_everything
from modularl_td3.devices import resolve_device
from modularl_td3.envs.gym import pitfalls
from modularl_td3.envs.gym.adapter import GymnasiumAdapter
from modularl_td3.envs.make import EnvSource, bind_env, call_env_function, make_env
from modularl_td3.errors import InputError
from modularl_td3.launch.inheritance import Inheritance
from modularl_td3.launch.limits import require_memory
from modularl_td3.launch.precision import require_usual_defaults, tf32_allowed
from modularl_td3.launch.resolve import complete
from modularl_td3.launch.simulators import fitted_to_simulator, simulator_options
from modularl_td3.launch.threads import useful_threads
from modularl_td3.launch.trial import tried
from modularl_td3.recipes.base import Recipe
from modularl_td3.recipes.catalog import RECIPES
from modularl_td3.recipes.logged_data import is_offline
from modularl_td3.recipes.spaces import Spaces
from modularl_td3.training.algorithms import Algorithm
from modularl_td3.training.loop import Collector
from modularl_td3.training.offline import NoCollector


@dataclass(frozen=True)
class Assembly:
    recipe: Recipe  # with nothing left to derive, and its parts named as they were given
    env_source: EnvSource | None
    spaces: Spaces
    algorithm: Algorithm
    collector: Collector


@contextmanager
def assembled(
    recipe: Recipe, *, trial: bool = False, saved: dict[str, Any] | None = None
) -> Iterator[Assembly]:
    """Environments and workers end with the block, and PyTorch gets its settings back.

    `saved` is the algorithm's state that the caller is about to load, if the run is resumed.
    """
    require_usual_defaults()
    source = None if recipe.env is None else bind_env(recipe.env, recipe.env_kwargs)
    device = resolve_device(recipe.device)
    inheritance = Inheritance(recipe, saved)
    seed_everything(recipe.seed)
    with ExitStack() as cleanup:
        env, num_envs = None, 1
        if source is not None:
            env = _environment(recipe, source, device, cleanup)
            recipe = fitted_to_simulator(recipe, env, source)
            if not is_offline(recipe):
                num_envs = max(recipe.num_envs or 1, env.batch_size[0] * (recipe.workers or 1))
        given_threads, available = recipe.threads, torch.get_num_threads()
        recipe = complete(recipe, num_envs=num_envs, threads=available)
        if recipe.tf32 and device.type == "cuda":
            cleanup.enter_context(tf32_allowed())

        if env is None:
            spaces = inheritance.spaces_without_an_env(recipe, device)
        else:
            pitfalls.warn_of_statistics(env)
            if isinstance(env, GymnasiumAdapter) and callable(source) and recipe.eval_every:
                pitfalls.require_new_instances(env, partial(call_env_function, source, 1, device))
            spaces = Spaces.of(env, recipe, device)
        _require_fitting_actions(recipe, spaces)
        inheritance.require_fitting(spaces)
        require_memory(recipe, spaces)
        threads = given_threads or min(available, useful_threads(recipe, spaces.architecture))
        recipe = replace(recipe, threads=threads)
        cleanup.callback(torch.set_num_threads, available)
        torch.set_num_threads(threads)
        if trial:
            recipe = tried(recipe, spaces)
            spaces = spaces.sized_by(recipe)
        algorithm = inheritance.assemble(recipe, spaces)
        del inheritance  # replay has its own copy of a data set
        policy = algorithm.acting_policy.to(device)
        collector: Collector = NoCollector()
        if source is not None and not is_offline(recipe):
            collector = _collector(recipe, source, spaces, policy, cleanup)
        yield Assembly(recipe, source, spaces, algorithm, collector)


def _environment(
    recipe: Recipe, source: EnvSource, device: torch.device, cleanup: ExitStack
) -> EnvBase:
    # Workers build their own environments. This one then only shows its specs.
    size, where = (1, "cpu") if recipe.workers else (recipe.num_envs or 1, device)
    # An offline run's is the one that evaluates, which spares it starting a GPU simulator.
    backend = "gymnasium" if is_offline(recipe) and not callable(source) else recipe.backend
    given = {"backend": backend, "seed": recipe.seed, **simulator_options(recipe)}
    env = make_env(source, num_envs=size, device=where, **given)
    cleanup.callback(env.close, raise_if_closed=False)
    if isinstance(env, GymnasiumAdapter):
        env.set_seed(recipe.seed * size)  # rows count up from it; runs must share none
    return env


def _collector(
    recipe: Recipe, source: EnvSource, spaces: Spaces, policy: nn.Module, cleanup: ExitStack
) -> Collector:
    options: dict[str, Any] = {
        "frames_per_batch": recipe.frames_per_batch,
        "compile": recipe.compile,
    }
    if not recipe.workers:
        return DeviceCollector(spaces.env, policy, **options)
    options |= {"workers": recipe.workers, "backend": recipe.backend, "device": spaces.device}
    options |= {"envs_per_worker": (recipe.num_envs or 1) // recipe.workers, "seed": recipe.seed}
    pool = (
        RayWorkerCollector(source, policy, address=recipe.ray_address, **options)
        if recipe.ray_address
        else WorkerCollector(source, policy, **options)
    )
    cleanup.callback(pool.shutdown)
    return pool


def _require_fitting_actions(recipe: Recipe, spaces: Spaces) -> None:
    discrete = bool(spaces.architecture.num_actions)
    if recipe.discrete != discrete:
        needs, has = ("continuous", "discrete") if discrete else ("discrete", "continuous")
        fitting = [name for name, kind in RECIPES.items() if kind.discrete == discrete]
        owner = "data set" if spaces.env is None else "environment"
        raise InputError(
            f"The recipe {recipe.recipe} needs {needs} actions, but this {owner}'s are {has}. "
            f"Use --recipe {' or '.join(fitting)}."
        )
