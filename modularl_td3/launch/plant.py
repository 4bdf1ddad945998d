"""Checks the settings for a real plant against the run."""

from torchrl.envs import EnvBase

from modularl_td3.envs.gym.single import GymnasiumEnvs
from modularl_td3.errors import InputError
from modularl_td3.recipes.base import Recipe
from modularl_td3.settings.declaration import values_of
from modularl_td3.settings.plant import PlantSettings
from modularl_td3.settings.replay import ReplaySettings


def plant_of(recipe: Recipe) -> PlantSettings:
    has_settings = isinstance(recipe, PlantSettings)
    return PlantSettings(**values_of(recipe, PlantSettings) if has_settings else {})


def is_for_a_plant(recipe: Recipe) -> bool:
    return plant_of(recipe) != PlantSettings()


def require_a_plant(recipe: Recipe, env: EnvBase | None) -> None:
    plant = plant_of(recipe)
    for name in (name for name, value in vars(plant).items() if value):
        if recipe.workers or recipe.device != "cpu":
            raise InputError(f"{name} is for one process on the CPU. Leave out workers and device.")
        if not isinstance(env, GymnasiumEnvs):
            raise InputError(
                f"{name} needs a gymnasium.Env, but this is a {type(env).__name__}. Give an id, or "
                "a function that returns a single Gymnasium env."
            )
    if plant.controller is not None and isinstance(recipe, ReplaySettings):
        if recipe.init_from:
            raise InputError("controller and init_from would both drive the warm-up. Give one.")
        if recipe.hindsight:
            raise InputError(
                "hindsight would pair the controller's actions with other goals, and the policy "
                "would imitate that. Give controller or hindsight."
            )
        if (steps := recipe.warmup_steps or 0) < recipe.batch_size:
            raise InputError(
                f"warmup_steps is {steps:,}, which is too few to imitate the controller from. Make "
                f"it at least batch_size, {recipe.batch_size:,}, and best several episodes."
            )
