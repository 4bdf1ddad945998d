"""Finds runs, and groups those that differ only in their seed."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from modularl_td3.errors import InputError
from modularl_td3.paths import shown, user_path
from modularl_td3.reports.experiments import Settings, experiment_of, name_among, task_of
from modularl_td3.reports.statistics import running_mean
from modularl_td3.settings.fingerprints import DIGEST
from modularl_td3.storage.folder import INHERITED_COLUMNS, RunFolder
from modularl_td3.storage.metrics_file import read_metrics
from modularl_td3.storage.settings_file import read_settings
from modularl_td3.suggestions import suggest

RETURNS = ("eval_return", "episode_return")


@dataclass(frozen=True)
class RunRecord:
    """What a run's folder says about it, and the label that the user gave it."""

    path: Path
    settings: Settings
    metrics: dict[str, np.ndarray]
    label: str | None = None
    limits: tuple[float, float] = field(init=False)  # `ignore` may overwrite them in the settings

    def __post_init__(self) -> None:
        limits = self.settings.get("steps", 0), self.settings.get("stop_at_return", math.inf)
        object.__setattr__(self, "limits", limits)

    def series(self, column: str, x: str = "step") -> tuple[np.ndarray, np.ndarray]:
        """Return `x` and `column` in the rows that have both."""
        if not {column, x} <= self.metrics.keys():
            return np.empty(0), np.empty(0)
        filled = np.isfinite(self.metrics[column]) & np.isfinite(self.metrics[x])
        return self.metrics[x][filled], self.metrics[column][filled]

    def has(self, column: str) -> bool:
        return self.series(column)[0].size > 0

    def column_for(self, metric: str | None) -> str | None:
        """By default the evaluation return, or for a run that has none the training return."""
        return next(filter(self.has, [metric] if metric else RETURNS), None)

    @property
    def last_step(self) -> int:
        return int(self.series("step")[1].max(initial=0))

    @property
    def finished(self) -> bool:
        steps, goal = self.limits
        return self.last_step >= steps or any(
            self.series(self.column_for(None) or "")[1][-1:] >= goal
        )


@dataclass(frozen=True)
class Group:
    """The runs of one experiment that have `metric`, of which the `last` values are averaged."""

    env: str
    label: str
    metric: str
    last: int
    runs: list[RunRecord]

    def by_seed(self) -> list[list[RunRecord]]:
        """The runs of one seed are not independent, so they count as one."""
        seeds = defaultdict(list)
        for run in self.runs:
            seeds[str(run.settings.get("seed"))].append(run)
        return [seeds[seed] for seed in sorted(seeds)]

    def curve(self, run: RunRecord, x: str = "step") -> tuple[np.ndarray, np.ndarray]:
        places, values = run.series(self.metric, x)
        if not places.size:
            raise InputError(f"{run.path} has no {x} beside its {self.metric}. Plot it by steps.")
        return places, running_mean(values, self.last)

    def score(self, run: RunRecord) -> float:
        return float(self.curve(run)[1][-1])

    def scores(self) -> np.ndarray:
        """Return one for each seed."""
        return np.array([np.mean(list(map(self.score, repeats))) for repeats in self.by_seed()])


def find_runs(
    paths: Iterable[str | Path], labels: Sequence[str] = (), ignore: Sequence[str] = ()
) -> list[RunRecord]:
    """Read each run at or below one of `paths` once. A damaged one is left out, with a warning."""
    folders: dict[Path, tuple[RunFolder, str | None]] = {}
    for index, path in enumerate(user_path(path) for path in paths):
        label = labels[index] if labels else None
        for folder in _folders_below(path):
            if (first := folders.setdefault(folder.path.resolve(), (folder, label))[1]) != label:
                raise InputError(
                    f"{folder.path} is labelled both {first!r} and {label!r}. "
                    "Give folders that do not hold each other."
                )
    runs, faults = [], []
    for folder, label in folders.values():
        try:
            runs.append(_read_run(folder, label))
        except InputError as fault:
            faults.append(str(fault))
    if not runs:
        raise InputError("\n".join(faults) or "A report needs at least one run folder.")
    for message in faults:
        warnings.warn(f"A run is left out: {message}", stacklevel=1)
    names = {name for run in runs for name in run.settings}
    for name in set(ignore) - names:
        raise InputError(f"ignore has {name!r}, which no run has. {suggest(name, names)}")
    for run in runs:
        run.settings.update(dict.fromkeys(ignore, "any"))
    return runs


def group_runs(runs: Sequence[RunRecord], metric: str | None = None, last: int = 1) -> list[Group]:
    """Leave out runs without the metric. Evaluation and training returns never share a group."""
    keys: list[tuple] = []
    members = defaultdict(list)
    for run in runs:
        if column := run.column_for(metric):
            if (key := (run.label, experiment_of(run.settings), column)) not in keys:
                keys.append(key)
            members[keys.index(key)].append(run)

    firsts = [own[0] for own in members.values()]
    groups = []
    for (label, _, column), own in zip(keys, members.values(), strict=True):
        env = task_of(own[0].settings)
        rivals = [r.settings for r in firsts if (r.label, task_of(r.settings)) == (label, env)]
        groups.append(Group(env, name_among(own[0].settings, rivals, label), column, last, own))
    labels = list(dict.fromkeys(run.label for run in runs))
    return sorted(
        groups,
        key=lambda g: (g.env, g.metric != RETURNS[0], labels.index(g.runs[0].label), _order(g)),
    )


def _order(group: Group) -> list[str | float]:
    """By the value of the numbers in a name, so that 64 comes before 128."""
    parts = re.split(r"(\d+\.?\d*(?:e[-+]\d+)?)", group.label)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _folders_below(path: Path) -> list[RunFolder]:
    found = [RunFolder(file.parent) for file in sorted(path.rglob("settings.toml"))]
    # Below `path`, a settings file with no metrics beside it is just a file.
    found = [
        folder for folder in found if folder.path == path.absolute() or folder.metrics.exists()
    ]
    if not found:
        reason = "holds no run" if path.is_dir() else "is not a folder"
        raise InputError(f"{path} {reason}. Give a run's folder, or a folder of runs.")
    return found


def _read_run(folder: RunFolder, label: str | None) -> RunRecord:
    settings = read_settings(folder.settings)
    limits = [settings.get(name, 0) for name in ("steps", "stop_at_return")]
    has_task = settings.get("env") or settings.get("dataset")
    if not has_task or not all(isinstance(limit, int | float) for limit in limits):
        raise InputError(
            f"{folder.settings} is not a run's: it needs an env or a dataset, and numbers for its "
            "limits. Give only folders that `modularl-td3 train` wrote."
        )
    settings |= folder.read_inputs()
    settings.pop(INHERITED_COLUMNS, None)  # they only name what the policy observes
    for name, value in settings.items():
        # Format versions 1 and 2 stored no digest, so only one sweep's runs are known to agree.
        if name != "dataset" and re.fullmatch("<.*>", str(value)) and not re.search(DIGEST, value):
            settings[name] = f"{value} of {folder.name.partition('/')[0]}"
    if "prefill" in settings:  # each run has its own copy
        settings["prefill"] = Path(str(settings["prefill"])).name
    if settings.get("flat_images"):  # as every run of format version 1 has, with images or without
        settings["flat_images"] = _may_observe_images(folder)
    metrics = read_metrics(folder.metrics) if folder.metrics.exists() else {}
    return RunRecord(Path(shown(folder.path)), settings, metrics, label)


def _may_observe_images(folder: RunFolder) -> bool:
    # These need torch, which most reports do without.
    from modularl_td3.modules.architecture import Architecture
    from modularl_td3.modules.images import is_image
    from modularl_td3.policies.policy_file import read_policy

    try:
        description, _ = read_policy(folder.policy)
    except InputError:
        return True
    return any(map(is_image, Architecture.from_json(description["architecture"]).observations))
