"""From the recipe's defaults, a preset, a file and flags to the settings of one run."""

import math
from collections import ChainMap
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from modularl_td3.console import console
from modularl_td3.errors import InputError
from modularl_td3.launch.limits import require_within_limits
from modularl_td3.launch.threads import useful_threads
from modularl_td3.recipes.base import Recipe
from modularl_td3.recipes.catalog import RECIPES, find_recipe
from modularl_td3.recipes.logged_data import is_offline
from modularl_td3.settings.declaration import settings_of
from modularl_td3.settings.import_names import import_named, short_name
from modularl_td3.suggestions import suggest

Values = dict[str, Any]

RAY_WORKERS = 2


def resolve(*layers: Mapping[str, Any], resuming: bool = False) -> Recipe:
    """Check each layer of given values, and lay each over those before it.

    A run that is `resuming` has spelt out what it adopted from `init_from`, which may be gone.
    """
    name, kind = find_recipe(_last(layers, "recipe", Recipe))
    given = [_checked(layer, name, kind) for layer in layers]
    env, device, has_preset = (_last(given, key, kind) for key in ("env", "device", "preset"))
    preset = preset_of(kind, env, device) if has_preset else {}
    adopted: Values = {}
    if not resuming and (earlier := _last(given, "init_from", kind)):
        from modularl_td3.launch.earlier import adopted_settings  # it needs torch

        adopted = adopted_settings(earlier, kind, ChainMap(*reversed(given)))

    values = defaults_of(kind)
    origins: dict[str, int] = {}  # 0 for the preset, and from 1 for the user's layers
    for rank, layer in enumerate([_checked(preset | adopted, name, kind), *given]):
        # Or a rate for one side, from further down, would outlast a new rate for both.
        layer = dict.fromkeys(side for key in layer for side in _splits(kind, key)) | layer
        for key, value in layer.items():
            are_tables = isinstance(value, dict) and isinstance(values[key], dict)
            values[key] = values[key] | value if are_tables else value
        origins |= dict.fromkeys(layer, rank)
    recipe = replace(kind(**values), recipe=name)
    recipe = _with_a_source_of_data(recipe, origins)
    _refuse_ignored(recipe, origins)
    fixed = {key: about.value for key, about in recipe.unused().items() if about.value is not None}
    recipe = replace(recipe, **fixed)
    require_within_limits(recipe)
    recipe = _with_envs(recipe, origins)

    used = [key for key in applied(recipe) if origins.get(key) == 0 and key not in adopted]
    if used and not recipe.quiet:
        listed = ", ".join(f"{key} {as_text(getattr(recipe, key))}" for key in used)
        console.print(f"Preset for {name} on this task (--no-preset drops it): {listed}")
    return recipe


def defaults_of(kind: type[Recipe]) -> Values:
    return {name: known.convert(known.default) for name, known in settings_of(kind).items()}


def preset_of(kind: type[Recipe], env: object, device: str) -> Values:
    """A default that a subclass changes wins over the presets that it inherits."""
    heirs = list(
        takewhile(lambda base: not {"presets", "preset_for"} & vars(base).keys(), kind.mro())
    )
    preset = kind.preset_for(env if isinstance(env, str) else None, device)
    changed = {name for heir in heirs for name in vars(heir)}
    # Named again, or the preset's rate for both sides would reset them.
    sides = {side for name in preset for side in _splits(kind, name)} & changed
    preset = {name: value for name, value in preset.items() if name not in changed}
    return preset | {side: settings_of(kind)[side].default for side in sorted(sides)}


def complete(recipe: Recipe, *, num_envs: int, threads: int) -> Recipe:
    """Fill in what depends on the environments that were built, and on this machine."""
    derived = recipe.derived(num_envs) | {"threads": min(threads, useful_threads(recipe))}
    values: Values = {key: value for key, value in derived.items() if getattr(recipe, key) is None}
    frames = recipe.frames_per_batch or values["frames_per_batch"]
    values["frames_per_batch"] = num_envs * math.ceil(frames / num_envs)
    if recipe.frames_per_batch not in (None, values["frames_per_batch"]):
        console.print(
            f"frames_per_batch rises from {frames:,} to {values['frames_per_batch']:,}, "
            f"because the {num_envs:,} environments step together."
        )
    return replace(recipe, num_envs=num_envs, **values)


def applied(recipe: Recipe) -> Values:
    """Return the settings that have a value and an effect. A recipe implies its own parts."""
    implied = parts_of(recipe).keys() - given_parts(recipe).keys()
    return {
        name: value
        for name, value in vars(recipe).items()
        if value is not None and name not in implied and _unmet(recipe, name) is None
    }


def parts_of(recipe: Recipe) -> Values:
    """Return the functions and classes that the recipe calls, or their names."""
    known = settings_of(type(recipe))
    return {name: part for name, part in vars(recipe).items() if known[name].is_part and part}


def given_parts(recipe: Recipe) -> Values:
    """Return the parts that are not the recipe's own."""
    known = settings_of(type(recipe))

    def is_own(name: str, part: Any) -> bool:
        own, named = known[name].default, short_name(part)
        return part is own or (own and named == short_name(own) and not named.startswith("<"))

    return {name: part for name, part in parts_of(recipe).items() if not is_own(name, part)}


def with_parts_imported(recipe: Recipe) -> Recipe:
    named = {name: part for name, part in parts_of(recipe).items() if isinstance(part, str)}
    return replace(recipe, **{name: import_named(name, part) for name, part in named.items()})


def without(values: Values, names: Container[str]) -> Values:
    return {name: value for name, value in values.items() if name not in names}


def as_text(value: object) -> str:
    """Write a value as a flag takes it."""
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return short_name(value) if callable(value) else str(value)


def _last(layers: Sequence[Mapping[str, Any]], name: str, kind: type[Recipe]) -> Any:
    found = (layer[name] for layer in reversed(layers) if name in layer)
    return next(found, getattr(kind, name))


def _checked(layer: Mapping[str, Any], recipe: str, kind: type[Recipe]) -> Values:
    known = settings_of(kind)
    for name in layer:
        if name not in known:
            others = [other for other, built_in in RECIPES.items() if name in settings_of(built_in)]
            fault = f"{name!r} is not a setting."
            if others:
                fault = f"{name} does not apply to {recipe}, only to {', '.join(others)}."
            raise InputError(f"{fault} {suggest(name, known) or _place_for(name, layer)}".strip())
    values = {name: known[name].convert(value) for name, value in layer.items() if name != "recipe"}
    return {name: value for name, value in values.items() if value is not None}


def _place_for(name: str, layer: Mapping[str, Any]) -> str:
    """An unknown name may be an argument of something else that the user gave."""
    if layer.get("dataset"):
        from modularl_td3.replay.logged.loading import OPTIONS  # which imports torch

        if name == "columns":
            return "Give the data set's columns as dataset_columns."
        if name in OPTIONS:
            return "Give it in dataset_options."
    if parts := [part for part in ("loss", "actor", "critic") if layer.get(part)]:
        return (
            f"If it is an argument of your {' or '.join(parts)}, bind it with functools.partial, "
            f"or as in module:name({name}=...)."
        )
    return ""


def _splits(kind: type[Recipe], name: str) -> list[str]:
    return [other for other, known in settings_of(kind).items() if known.rule.splits == name]


def _unmet(recipe: Recipe, name: str) -> tuple[str, str] | None:
    """Return the setting that switches this one off, and the way to switch it on."""
    if unused := recipe.unused().get(name):
        return unused.switch, unused.on
    sides = _splits(type(recipe), name)
    if sides and all(getattr(recipe, side) is not None for side in sides):
        return sides[0], "left out"
    known = settings_of(type(recipe))
    needs = known[name].rule.needs
    if not needs:
        return None
    switch, *values = needs
    value = getattr(recipe, switch)
    if value not in values if values else not value:
        on = " or ".join(values) or {bool: "true", str: "given"}.get(known[switch].kind, "above 0")
        return _unmet(recipe, switch) or (switch, on)
    return _unmet(recipe, switch)


def _refuse_ignored(recipe: Recipe, origins: dict[str, int]) -> None:
    """A later layer may switch off what an earlier one set up. Nothing else may go unused."""
    unused = recipe.unused()
    for name, rank in origins.items():
        if name in unused and unused[name].value == getattr(recipe, name):
            continue
        if rank and (unmet := _unmet(recipe, name)) and origins.get(unmet[0], 0) <= rank:
            raise InputError(
                f"{name} has no effect unless {unmet[0]} is {unmet[1]}. "
                f"Change {unmet[0]}, or leave {name} out."
            )


def _with_a_source_of_data(recipe: Recipe, origins: dict[str, int]) -> Recipe:
    """Without an environment, a run that has a data set is offline."""
    has_dataset = vars(recipe).get("dataset")
    if is_offline(recipe) and not has_dataset:
        raise InputError(
            f"{recipe.recipe} is to train offline, but no dataset is given. Name one, or set "
            "offline to false."
        )
    if recipe.env is not None or is_offline(recipe):
        return recipe
    if not has_dataset or origins.get("offline"):
        raise InputError("No environment is given. Name one, such as Pendulum-v1.")
    return replace(recipe, offline=True)  # type: ignore[call-arg]


def _with_envs(recipe: Recipe, origins: dict[str, int]) -> Recipe:
    workers = recipe.workers
    if workers is None:
        workers = RAY_WORKERS if recipe.ray_address else 0
    if recipe.ray_address and not workers:
        raise InputError("ray_address has no effect with 0 workers. Set workers to 1 or more.")
    processes = max(workers, 1)
    num_envs = recipe.num_envs or processes
    if num_envs % processes and origins.get("num_envs"):
        raise InputError(
            f"num_envs is {num_envs}, but counts the environments of all {workers} workers. "
            f"Make it a multiple of {workers}."
        )
    return replace(recipe, workers=workers, num_envs=num_envs + -num_envs % processes)
