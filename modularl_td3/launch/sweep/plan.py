"""From seeds and a grid to the settings and the name of each run. All are checked beforehand."""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import date, time
from numbers import Real
from typing import Any, NamedTuple

from modularl_td3.console import muted
from modularl_td3.errors import InputError
from modularl_td3.launch.resolve import Values, resolve
from modularl_td3.recipes.base import Recipe
from modularl_td3.settings.declaration import settings_of
from modularl_td3.settings.fingerprints import recorded
from modularl_td3.settings.import_names import short_name

MOST_RUNS = 10_000
LONGEST_NAME = 120  # in bytes, of which a file system allows 255

Grid = dict[str, list[Any]]


class PlannedRun(NamedTuple):
    name: str  # its folder below the sweep's, as in tau=0.01/seed=2
    recipe: Recipe


def plan(from_file: Values, given: Values, seeds: Any, grid: Any) -> list[PlannedRun]:
    """Return the runs seed by seed, so that a sweep that is under way covers the whole grid."""
    seeds = list(map(settings_of(Recipe)["seed"].convert, _listed("seeds", seeds)))
    axes = _axes(grid, given)
    if (count := len(seeds) * math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(
            f"The sweep has {count:,} runs, but may have {MOST_RUNS:,} at most. Use fewer values."
        )
    if len(set(seeds)) < len(seeds):
        raise InputError(f"seeds is {seeds}, which repeats a seed. Give each once.")

    recipes: dict[str, Recipe] = {}
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        with muted(bool(recipes)):  # the preset is announced once
            recipe = resolve(from_file, _with_point(given, point))
        if not isinstance(recipe.logger, str | None):
            raise InputError("The runs of a sweep cannot share a logger object. Give its name.")
        if (name := _name(point, recipe)) in recipes:
            raise InputError(
                f"The grid has {name} twice. Give each value once, and each function its own name."
            )
        recipes[name] = recipe
    return [
        PlannedRun(f"{name}/seed={seed}".lstrip("/"), replace(recipe, seed=seed))
        for seed in seeds
        for name, recipe in recipes.items()
    ]


def recordable(value: Any) -> Any:
    """Return what TOML can hold of a value. It is the same from Python as from a flag."""
    is_small = hasattr(value, "tolist") and math.prod(value.shape) <= LONGEST_NAME
    value = value.tolist() if is_small else value
    if isinstance(value, dict):
        return {str(name): recordable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(recordable, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) or callable(value):
        return short_name(value if isinstance(value, str) else recorded(value))
    if isinstance(value, Real | date | time):
        return value
    return "None" if value is None else recorded(value)


def _listed(name: str, values: Any) -> list[Any]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    listed = list(itertools.islice(values, MOST_RUNS + 1)) if is_list else []
    if not listed:
        raise InputError(f"{name} is {values!r}, but must be a list of one or more values.")
    if len(listed) > MOST_RUNS:
        raise InputError(f"{name} has more than the {MOST_RUNS:,} runs that a sweep may have.")
    return listed


def _axes(grid: Any, given: Values) -> Grid:
    if not isinstance(grid, Mapping) or not all(isinstance(name, str) for name in grid):
        raise InputError(f"grid is {grid!r}, but must be a dict such as {{'tau': [0.005, 0.01]}}.")
    if "seed" in given or "seed" in grid:
        raise InputError("A sweep takes no seed. List its seeds in `seeds`, as in --seeds 0 1 2.")
    for name in grid:
        setting, _, entry = name.partition(".")
        if setting in ("ray_address", "quiet"):
            raise InputError(f"{setting} applies to the whole sweep. Take it out of the grid.")
        if entry and not isinstance(table := given.get(setting, {}), Mapping):
            raise InputError(f"The grid has {name}, but {setting} is {table!r}, and no table.")
        if (entry in given.get(setting, {}) or setting in grid) if entry else (name in given):
            raise InputError(f"{name} is both in the grid and given beside it. Drop one of them.")
    return {name: _listed(f"The grid's {name}", grid[name]) for name in sorted(grid)}


def _with_point(given: Values, point: Values) -> Values:
    """A name such as env_kwargs.g stands for one entry of a table."""
    values = dict(given)
    for name, value in point.items():
        setting, _, entry = name.partition(".")
        values[setting] = {**values.get(setting, {}), entry: value} if entry else value
    return values


def _name(point: Values, recipe: Recipe) -> str:
    """Values are spelt as the recipe holds them, so that 1e3 and 1000 are one folder."""
    exact = ",".join(
        f"{name}={_spelt(recordable(getattr(recipe, name, value)))}"
        for name, value in point.items()
    )
    safe = re.sub(r"[^\w.,=+-]+", "_", exact).encode()[:LONGEST_NAME].decode(errors="ignore")
    if safe == exact:
        return safe
    return f"{safe.rstrip('_')}-{hashlib.sha256(exact.encode()).hexdigest()[:8]}"


def _spelt(value: Any) -> str:
    if isinstance(value, list) and value and all(isinstance(item, Real) for item in value):
        return "x".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
