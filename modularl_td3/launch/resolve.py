"""From the recipe's defaults, a preset, a file and flags to the settings of one run."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeVar

from modularl_td3.console import console
from modularl_td3.errors import InputError, suggest
from modularl_td3.recipes.catalog import RECIPES
from modularl_td3.recipes.presets import Values, preset_for
from modularl_td3.recipes.settings import Settings
from modularl_td3.settings.declaration import settings_of

Recipe = TypeVar("Recipe", bound=Settings)

SIDE_RATES = ("actor_lr", "critic_lr")
RAY_WORKERS = 2
WORK_PER_THREAD = 4_000_000  # multiply-adds in a forward pass; less does not repay the waking


def resolve(*layers: Mapping[str, Any]) -> Settings:
    """Check each layer of given values, and lay each over those before it."""
    name = _last(layers, "recipe")
    if not isinstance(name, str) or name not in RECIPES:
        raise InputError(
            f"recipe is {name!r}, but must be one of {', '.join(RECIPES)}. "
            + suggest(str(name), RECIPES)
        )
    given = [_checked(layer, name) for layer in layers]
    env = _last(given, "env")
    if env is None:
        raise InputError("No environment is given. Name one, such as Pendulum-v1.")
    preset = preset_for(name, env, _last(given, "device")) if _last(given, "preset") else {}

    values: Values = {}
    origins: dict[str, int] = {}  # 0 for the preset, and from 1 for the user's layers
    for rank, layer in enumerate([_checked(preset, name), *given]):
        if "lr" in layer:  # or a rate for one side, from further down, would outlast it
            sides = set(SIDE_RATES) & settings_of(RECIPES[name]).keys()
            layer = dict.fromkeys(sides) | layer
        values |= layer
        origins |= dict.fromkeys(layer, rank)
    settings = RECIPES[name](**values)
    _refuse_ignored(settings, origins)
    settings = _with_envs(settings, origins)

    used = [key for key, value in applied(settings).items() if origins.get(key) == 0]
    if used:
        listed = ", ".join(f"{key} {as_text(getattr(settings, key))}" for key in used)
        console.print(f"Preset for {name} on this task (--no-preset drops it): {listed}")
    return settings


def complete(settings: Recipe, *, num_envs: int, threads: int) -> Recipe:
    """Fill in what depends on the environments that were built, and on this machine."""
    widths = (*settings.hidden_sizes, 1)
    work = sum(inputs * outputs for inputs, outputs in pairwise(widths))
    work += 4 * settings.history * settings.history_size**2
    useful = max(1, settings.batch_size * work // WORK_PER_THREAD)
    derived = settings.derived(num_envs) | {"threads": min(threads, useful)}
    values: Values = {
        key: value for key, value in derived.items() if getattr(settings, key) is None
    }
    frames = settings.frames_per_batch or values["frames_per_batch"]
    values["frames_per_batch"] = num_envs * math.ceil(frames / num_envs)
    if settings.frames_per_batch not in (None, values["frames_per_batch"]):
        console.print(
            f"frames_per_batch rises from {frames:,} to {values['frames_per_batch']:,}, "
            f"because the {num_envs:,} environments step together."
        )
    return replace(settings, num_envs=num_envs, **values)


def applied(settings: Settings) -> Values:
    """Return the settings that have a value and an effect."""
    return {
        name: value
        for name, value in vars(settings).items()
        if value is not None and _unmet(settings, name) is None
    }


def as_text(value: object) -> str:
    """Write a value as a flag takes it."""
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _last(layers: Any, name: str) -> Any:
    found = (layer[name] for layer in reversed(layers) if name in layer)
    return next(found, getattr(Settings, name))


def _checked(layer: Mapping[str, Any], recipe: str) -> Values:
    known = settings_of(RECIPES[recipe])
    for name in layer:
        if name not in known:
            others = [other for other, kind in RECIPES.items() if name in settings_of(kind)]
            fault = f"{name!r} is not a setting."
            if others:
                fault = f"{name} does not apply to {recipe}, only to {', '.join(others)}."
            raise InputError(f"{fault} {suggest(name, known)}")
    values = {name: known[name].convert(value) for name, value in layer.items()}
    return {name: value for name, value in values.items() if value is not None}


def _unmet(settings: Settings, name: str) -> tuple[str, str] | None:
    """Return the setting that switches this one off, and the way to switch it on."""
    if name == "lr" and all(getattr(settings, side, None) is not None for side in SIDE_RATES):
        return "actor_lr", "left out"
    needs = settings_of(type(settings))[name].rule.needs
    if not needs:
        return None
    switch, *values = needs
    value = getattr(settings, switch)
    if value not in values if values else not value:
        return _unmet(settings, switch) or (switch, " or ".join(values) or "above 0")
    return _unmet(settings, switch)


def _refuse_ignored(settings: Settings, origins: dict[str, int]) -> None:
    """A later layer may switch off what an earlier one set up. Nothing else may go unused."""
    for name, rank in origins.items():
        if rank and (unmet := _unmet(settings, name)) and origins.get(unmet[0], 0) <= rank:
            raise InputError(
                f"{name} has no effect unless {unmet[0]} is {unmet[1]}. "
                f"Change {unmet[0]}, or leave {name} out."
            )


def _with_envs(settings: Recipe, origins: dict[str, int]) -> Recipe:
    workers = settings.workers
    if workers is None:
        workers = RAY_WORKERS if settings.ray_address else 0
    if settings.ray_address and not workers:
        raise InputError("ray_address has no effect with 0 workers. Set workers to 1 or more.")
    processes = max(workers, 1)
    num_envs = settings.num_envs or processes
    if num_envs % processes and origins.get("num_envs"):
        raise InputError(
            f"num_envs is {num_envs}, but counts the environments of all {workers} workers. "
            f"Make it a multiple of {workers}."
        )
    return replace(settings, workers=workers, num_envs=num_envs + -num_envs % processes)
