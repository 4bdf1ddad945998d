"""Starts a run in one direction: describe its task, freeze its settings, and build it."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from modularl_td3.collectors.device import DeviceCollector
from modularl_td3.collectors.processes import WorkerCollector
from modularl_td3.collectors.ray_workers import RayWorkerCollector
from modularl_td3.collectors.realtime import RealtimeCollector
from modularl_td3.envs.gym.pitfalls import statistics_fault
from modularl_td3.errors import InputError
from modularl_td3.generators import seed_everything
from modularl_td3.launch.build import Built, build, logged_rows
from modularl_td3.launch.dry_run import dry_run
from modularl_td3.launch.freeze import freeze
from modularl_td3.launch.plant import plant_of
from modularl_td3.launch.precision import require_usual_defaults, tf32_allowed
from modularl_td3.launch.resolve import is_offline
from modularl_td3.launch.task import Task, describe
from modularl_td3.recipes.base import Recipe
from modularl_td3.recipes.off_policy import OffPolicyRecipe
from modularl_td3.settings.fingerprints import fingerprint
from modularl_td3.settings.import_names import import_named
from modularl_td3.storage.folder import INHERITED_COLUMNS
from modularl_td3.training.algorithms import Algorithm
from modularl_td3.training.experience import Experience
from modularl_td3.warm_start.pretrained import Pretrained
from modularl_td3.warm_start.weights import require_same_columns, require_same_spaces


@dataclass(frozen=True)
class Assembly:
    recipe: Recipe  # frozen, with its parts named as they were given
    task: Task
    algorithm: Algorithm
    experience: Experience | None
    inputs: dict[str, Any]  # what it has read, since a path may come to hold something else


@contextmanager
def assembled(recipe: Recipe, saved: dict[str, Any] | None = None) -> Iterator[Assembly]:
    """Environments and workers end with the block, and PyTorch gets its settings back.

    `saved` is the algorithm's state that the caller is about to load, if the run is resumed.
    """
    require_usual_defaults()
    with ExitStack() as cleanup:
        assembly = _assemble(recipe, saved, cleanup)
        del saved  # replay will have its own copy of the rows
        yield assembly


def _assemble(recipe: Recipe, saved: dict[str, Any] | None, cleanup: ExitStack) -> Assembly:
    pretrained = None
    if recipe.init_from and saved is None:
        pretrained = Pretrained.read(recipe.init_from, recipe.vec_normalize, with_critics=True)
    seed_everything(recipe.seed)
    task, log = describe(recipe, pretrained, saved, cleanup)
    if task.env is not None and (fault := statistics_fault(task.env)):
        if saved is None:
            raise InputError(fault)
        warnings.warn(fault, stacklevel=1)  # a run that is under way can only go on as it began

    recipe, architecture = freeze(recipe, task)
    if pretrained:
        require_same_spaces(pretrained, architecture)
        if isinstance(recipe, OffPolicyRecipe):
            require_same_columns(pretrained, recipe.dataset_columns)
    if recipe.tf32 and task.device.type == "cuda":
        cleanup.enter_context(tf32_allowed())
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(recipe.threads or 1)

    logged = logged_rows(recipe, task, architecture, log, saved)
    if saved is None:
        dry_run(recipe, task, architecture)
    built = build(recipe, task, architecture, logged, pretrained)
    relabels = isinstance(recipe, OffPolicyRecipe) and recipe.hindsight and not recipe.offline
    if task.env is not None and (recipe.workers or is_offline(recipe)) and not relabels:
        task.env.close(raise_if_closed=False)  # before others are opened in its place
    experience = None if is_offline(recipe) else _experience(recipe, task, built, cleanup)
    inputs = {
        "logged_rows": logged.checksums and fingerprint(logged.checksums),
        "pretrained_weights": pretrained and fingerprint(pretrained.weights),
        INHERITED_COLUMNS: pretrained and pretrained.columns,
    }
    inputs = {name: value for name, value in inputs.items() if value}
    return Assembly(recipe, task, built.algorithm, experience, inputs)


def _experience(recipe: Recipe, task: Task, built: Built, cleanup: ExitStack) -> Experience:
    assert task.source is not None
    options: dict[str, Any] = {
        "frames_per_batch": recipe.frames_per_batch,
        "info_keys": (isinstance(recipe, OffPolicyRecipe) and recipe.info_keys) or (),
        "compile": recipe.compile,
    }
    collector: Any
    if recipe.workers:
        options |= {"workers": recipe.workers, "backend": recipe.backend, "device": task.device}
        options |= {"envs_per_worker": task.num_envs // recipe.workers, "seed": recipe.seed}
        collector = (
            RayWorkerCollector(task.source, built.policy, address=recipe.ray_address, **options)
            if recipe.ray_address
            else WorkerCollector(task.source, built.policy, **options)
        )
        cleanup.callback(collector.shutdown)
    else:
        plant = plant_of(recipe)
        if plant.applied_action is not None:
            task.env.record_applied_actions(plant.applied_action)  # type: ignore[union-attr]
        if plant.realtime:
            collector = RealtimeCollector(task.env, built.policy, last_step=recipe.steps, **options)
            cleanup.callback(collector.pause)
        else:
            collector = DeviceCollector(task.env, built.policy, **options)
        collector.controller = None if plant.controller is None else _function(plant.controller)
    return Experience(collector, built.window, seed=recipe.seed, device=task.device)


def _function(controller: Any) -> Any:
    function = import_named("controller", controller) if isinstance(controller, str) else controller
    if not callable(function):
        raise InputError(f"controller is a {type(function).__name__}, but must be a function.")
    return function
