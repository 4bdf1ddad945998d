"""Fills in the settings that depend on the task, and refuses those that do not fit it."""

from dataclasses import replace
from functools import partial

import torch

from modularl_td3.console import console
from modularl_td3.envs.gym import pitfalls
from modularl_td3.envs.gym.adapter import GymnasiumAdapter
from modularl_td3.envs.make import call_env_function, make_evaluation_env
from modularl_td3.envs.simulators.adapter import SimulatorEnv
from modularl_td3.errors import InputError
from modularl_td3.launch.limits import require_fitting_sizes
from modularl_td3.launch.plant import plant_of, require_a_plant
from modularl_td3.launch.resolve import Values
from modularl_td3.launch.task import Task
from modularl_td3.launch.threads import useful_threads
from modularl_td3.launch.unused import refuse_unused
from modularl_td3.modules.architecture import Architecture
from modularl_td3.recipes.base import Recipe, Unused
from modularl_td3.recipes.catalog import RECIPES
from modularl_td3.recipes.off_policy import OffPolicyRecipe


def freeze(recipe: Recipe, task: Task) -> tuple[Recipe, Architecture]:
    """Return the settings that the run is built from and saves. Nothing changes them later."""
    _require_fitting_actions(recipe, task)
    if (realtime := plant_of(recipe).realtime) and recipe.eval_every is None:
        console.print("Evaluation is off, as it holds up the plant (see --eval-every).")
        recipe = replace(recipe, eval_every=0)
    recipe = completed(replace(recipe, **_for_a_simulator(recipe, task)), task.num_envs)
    require_a_plant(recipe, task.env)
    architecture = task.architecture(recipe)
    unused = architecture.unused_image_settings()
    if isinstance(recipe, OffPolicyRecipe) and not architecture.all_images:
        unused["image_shift"] = unused["encoder_size"]
    refuse_unused(recipe, {name: Unused(None, *why) for name, why in unused.items()})
    require_fitting_sizes(recipe, task.transition(architecture).bytes(), task.device)
    cores = max(1, torch.get_num_threads() - realtime)  # acting then keeps one to itself
    threads = recipe.threads or min(cores, useful_threads(recipe, architecture))
    return replace(recipe, threads=threads, eval_envs=_eval_envs(recipe, task)), architecture


def completed(recipe: Recipe, num_envs: int) -> Recipe:
    """Fill in what the recipe derives from the number of environments."""
    values = {k: v for k, v in recipe.derived(num_envs).items() if getattr(recipe, k) is None}
    frames = recipe.frames_per_batch or values["frames_per_batch"]
    values["frames_per_batch"] = rounded = frames + -frames % num_envs
    if recipe.frames_per_batch not in (None, rounded):
        console.print(
            f"frames_per_batch rises from {frames:,} to {rounded:,}, "
            f"because the {num_envs:,} environments step together."
        )
    return replace(recipe, num_envs=num_envs, **values)


def _for_a_simulator(recipe: Recipe, task: Task) -> Values:
    """Return the defaults of a run on Isaac Lab, mjlab or ManiSkill."""
    env, values = task.env, Values()
    if not isinstance(env, SimulatorEnv):
        return values
    if recipe.actor_keys is None and env.actor_keys:
        values["actor_keys"] = env.actor_keys
        console.print(f"The actor observes only {', '.join(env.actor_keys)} (see --actor-keys).")
    if recipe.eval_every is None:
        console.print("Evaluation is off, as it interrupts every episode (see --eval-every).")
        values["eval_every"] = 0
    return values


def _eval_envs(recipe: Recipe, task: Task) -> int | None:
    """Any other env may be the client of one real plant. Find out now if a second cannot open."""
    env, source, count = task.env, task.source, recipe.eval_envs
    if env is None or source is None:
        return None
    if count is None:
        count = recipe.eval_episodes if pitfalls.is_simulation(env) else 0
    if not (count and recipe.eval_every and callable(source)):
        return count
    if isinstance(env, GymnasiumAdapter):
        pitfalls.require_new_instances(env, partial(call_env_function, source, 1, task.device))
    elif isinstance(env, SimulatorEnv):
        fault, fix = (
            f"eval_envs is {count:,}, which takes a second simulator",
            "Set eval_envs to 0.",
        )
        if env.contract.one_per_process:
            raise InputError(f"{fault}, and Isaac Lab allows one in a process. {fix}")
        try:
            make_evaluation_env(source, num_envs=1, device=env.device, seed=None).close()
        except RuntimeError as error:
            raise InputError(f"{fault}, which cannot be built ({error}). {fix}") from error
    return count


def _require_fitting_actions(recipe: Recipe, task: Task) -> None:
    discrete = bool(task.spaces.num_actions)
    if recipe.discrete != discrete:
        needs, has = ("continuous", "discrete") if discrete else ("discrete", "continuous")
        fitting = [name for name, kind in RECIPES.items() if kind.discrete == discrete]
        owner = "data set" if task.env is None else "environment"
        raise InputError(
            f"The recipe {recipe.recipe} needs {needs} actions, but this {owner}'s are {has}. "
            f"Use --recipe {' or '.join(fitting)}."
        )
