"""Which settings make two runs different experiments, and the names that tell those apart."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import PurePath
from typing import Any

from modularl_td3.recipes.base import Recipe
from modularl_td3.recipes.catalog import RECIPES
from modularl_td3.settings.declaration import settings_of

Settings = dict[str, Any]

# Runs that differ only in these are samples of one experiment.
INCIDENTAL_SETTINGS = frozenset(
    {"seed", "eval_every", "eval_episodes", "eval_envs", "checkpoint_every", "log_every", "logger"}
    | {"compile", "threads", "ray_address", "quiet"}
)
# A user's own parts. A name always shows them, since its recipe's would mislead otherwise.
OWN_PARTS = ("actor", "critic", "loss", "env_kwargs")


def experiment_of(settings: Settings) -> Settings:
    """Return the settings that count. They are equal for the runs of one experiment.

    A setting that is younger than a run has its default there, as it does on a resume.
    """
    return {
        name: value
        for name, value in (_defaults_of(_recipe_of(settings)) | settings).items()
        if name not in INCIDENTAL_SETTINGS and value is not False and value not in (None, {})
    }


def task_of(settings: Settings) -> str:
    """The environment, or for a run without one its data set: a file's name or a Minari id."""
    if env := settings.get("env"):
        return str(env)
    dataset = PurePath(str(settings["dataset"]))
    return dataset.name if dataset.suffix or dataset.is_absolute() else dataset.as_posix()


def name_among(settings: Settings, rivals: Sequence[Settings], label: str | None) -> str:
    """Return the label or the recipe, and then the settings in which a rival differs."""

    def differs(name: str, other: Settings) -> bool:
        # It goes without saying that another recipe lacks a setting, or has another default.
        is_implied = other.get("recipe") != settings.get("recipe") and (
            name not in other or (_is_default(name, settings) and _is_default(name, other))
        )
        return not is_implied and experiment_of(other).get(name) != experiment.get(name)

    experiment = experiment_of(settings)
    words = [label or _recipe_of(settings)]
    for name, value in sorted(settings.items()):
        is_own_part = not label and name in OWN_PARTS and name in experiment
        if (label or name != "recipe") and (is_own_part or any(differs(name, r) for r in rivals)):
            words += _spelt_out(name, value)
    return " ".join(words)


def method_names(runs: Sequence[tuple[Settings, str | None]]) -> list[tuple[str, str]]:
    """Name the task and the method of each experiment, given with its label.

    A method keeps its name from task to task. So that has only the settings in which runs of one
    recipe on one task differ, and none that a preset or the user chose for a task.
    """
    experiments = [experiment_of(settings) for settings, _ in runs]
    tasks = []
    for settings, _ in runs:
        variants = [one.get("env_kwargs") for one, _ in runs if task_of(one) == task_of(settings)]
        own = settings.get("env_kwargs")
        shown = _spelt_out("env_kwargs", own) if own and any(v != own for v in variants) else []
        tasks.append(" ".join([task_of(settings), *shown]))
    families = [(label, _recipe_of(settings)) for settings, label in runs]
    varied: dict[tuple, set[str]] = {family: {"actor", "critic", "loss"} for family in families}
    firsts: dict[tuple, Settings] = {}
    for task, family, experiment in zip(tasks, families, experiments, strict=True):
        first = firsts.setdefault((task, family), experiment)
        varied[family] |= {k for k in first | experiment if first.get(k) != experiment.get(k)}

    def method(settings: Settings, family: tuple) -> str:
        label, recipe = family
        is_mixed = label and len({other for named, other in families if named == label}) > 1
        names = sorted(varied[family] & settings.keys())
        words = [word for name in names for word in _spelt_out(name, settings[name])]
        return " ".join([label or recipe, *[f"recipe={recipe}"] * bool(is_mixed), *words])

    methods = [
        method(settings, family) for (settings, _), family in zip(runs, families, strict=True)
    ]
    return list(zip(tasks, methods, strict=True))


def _recipe_of(settings: Settings) -> str:
    return str(settings.get("recipe", Recipe.recipe))


@cache
def _defaults_of(recipe: str) -> Settings:
    """A user's recipe is never imported, so its defaults are unknown."""
    known = settings_of(RECIPES[recipe]) if recipe in RECIPES else {}
    return {
        name: list(one.default) if isinstance(one.default, tuple) else one.default
        for name, one in known.items()
    }


def _is_default(name: str, settings: Settings) -> bool:
    return settings[name] == _defaults_of(_recipe_of(settings)).get(name)


def _spelt_out(name: str, value: Any) -> list[str]:
    """A table's entries stand one by one, as in env_kwargs.g=3."""
    if isinstance(value, dict) and value:
        return [text for key in sorted(value) for text in _spelt_out(f"{name}.{key}", value[key])]
    if not isinstance(value, str):
        value = json.dumps(value, separators=(",", ":"), default=str, ensure_ascii=False)
    return [f"{name}={value}"]
