"""From the recipe's defaults, a preset, a file and flags to the settings of one run."""

from collections import ChainMap
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from modularl_td3.console import console
from modularl_td3.defaults import Usual
from modularl_td3.errors import InputError
from modularl_td3.launch.unused import refuse_unused, split_into, unused_settings
from modularl_td3.recipes.base import Recipe
from modularl_td3.recipes.catalog import RECIPES, find_recipe
from modularl_td3.recipes.off_policy import OffPolicyRecipe
from modularl_td3.settings.declaration import settings_of
from modularl_td3.settings.import_names import import_named, short_name
from modularl_td3.suggestions import suggest

Values = dict[str, Any]

RAY_WORKERS = 2
MOST_PRIORITIES = 2**27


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
        from modularl_td3.warm_start.pretrained import Pretrained  # which imports torch

        brought = Pretrained.read(earlier, _last(given, "vec_normalize", kind), with_critics=False)
        adopted = kind.warm_preset | brought.adopted_settings(ChainMap(*reversed(given)))
        adopted = {key: value for key, value in adopted.items() if key in settings_of(kind)}

    values = defaults_of(kind)
    origins: dict[str, int] = {}  # 0 for the preset, and from 1 for the user's layers
    for rank, layer in enumerate([_checked(preset | adopted, name, kind), *given]):
        # Or a rate for one side, from further down, would outlast a new rate for both.
        layer = dict.fromkeys(side for key in layer for side in split_into(kind, key)) | layer
        values = values | {key: _laid_over(values[key], value) for key, value in layer.items()}
        origins |= dict.fromkeys(layer, rank)
    if resuming:  # its file spells out the defaults too
        inherited = (item for base in kind.mro() for item in vars(base).items())
        values |= {k: one for k, one in inherited if isinstance(one, Usual) and one == values[k]}
    values["recipe"] = name
    recipe = _with_envs(_with_a_source_of_data(kind(**values), origins), origins)
    refuse_unused(recipe, unused := unused_settings(recipe), origins)
    recipe = replace(recipe, **{k: why.value for k, why in unused.items() if why.value is not None})
    rows = isinstance(recipe, OffPolicyRecipe) and recipe.replay != "uniform" and recipe.buffer_size
    if rows and rows > MOST_PRIORITIES:
        raise InputError(
            f"With priorities, buffer_size is {rows:,}, but may be at most {MOST_PRIORITIES:,}. "
            "Lower it."
        )

    ungiven = {key: value for key, value in applied(recipe).items() if origins.get(key) == 0}
    usual = defaults_of(kind)
    changed = {k: v for k, v in ungiven.items() if k in adopted and v != usual[k]}
    for title, shown in (
        (f"Preset for {name} on {env} (--no-preset drops it)", without(ungiven, adopted)),
        (f"With init_from, in place of the defaults of {name}", changed),
    ):
        if shown and not recipe.quiet:
            console.print(f"{title}: " + ", ".join(f"{k} {as_text(v)}" for k, v in shown.items()))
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
    sides = {side for name in preset for side in split_into(kind, name)} & changed
    preset = {name: value for name, value in preset.items() if name not in changed}
    return preset | {side: settings_of(kind)[side].default for side in sorted(sides)}


def applied(recipe: Recipe) -> Values:
    """Return the settings that have a value and an effect. A recipe implies its own parts."""
    implied = parts_of(recipe).keys() - given_parts(recipe).keys()
    unused = unused_settings(recipe)
    return {
        name: value
        for name, value in vars(recipe).items()
        if value is not None and name not in implied and name not in unused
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


def with_parts(recipe: Recipe, wrap: Callable[[str, Any], Any] = lambda _, part: part) -> Recipe:
    """Return the recipe with each of its parts imported, and passed through `wrap`."""
    parts = parts_of(recipe).items()
    imported = {k: import_named(k, part) if isinstance(part, str) else part for k, part in parts}
    return replace(recipe, **{name: wrap(name, part) for name, part in imported.items()})


def is_offline(recipe: Recipe) -> bool:
    return isinstance(recipe, OffPolicyRecipe) and recipe.offline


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
    if "dataset" in layer:
        from modularl_td3.datasets.loading import OPTIONS  # which imports torch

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


def _laid_over(below: Any, value: Any) -> Any:
    return below | value if isinstance(value, dict) and isinstance(below, dict) else value


def _with_a_source_of_data(recipe: Recipe, origins: dict[str, int]) -> Recipe:
    """Without an environment, a run that has a data set is offline."""
    if isinstance(recipe, OffPolicyRecipe):
        if recipe.offline and recipe.dataset is None:
            raise InputError(
                f"{recipe.recipe} is to train offline, but no dataset is given. Name one, or set "
                "offline to false."
            )
        may_be_offline = recipe.offline or not origins.get("offline")
        if recipe.env is None and recipe.dataset is not None and may_be_offline:
            return replace(recipe, offline=True)
    if recipe.env is None:
        raise InputError("No environment is given. Name one, such as Pendulum-v1.")
    return recipe


def _with_envs(recipe: Recipe, origins: dict[str, int]) -> Recipe:
    if is_offline(recipe):
        return recipe
    workers = recipe.workers
    if workers is None:
        workers = RAY_WORKERS if recipe.ray_address else 0
    processes = max(workers, 1)
    num_envs = recipe.num_envs or processes
    if num_envs % processes and origins.get("num_envs"):
        raise InputError(
            f"num_envs is {num_envs}, but counts the environments of all {workers} workers. "
            f"Make it a multiple of {workers}."
        )
    return replace(recipe, workers=workers, num_envs=num_envs + -num_envs % processes)
