"""Finds runs, groups those that differ only in their seed, and estimates over the seeds."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from modularl_td3.errors import InputError
from modularl_td3.storage.folder import RunFolder
from modularl_td3.storage.metrics_file import read_metrics
from modularl_td3.storage.settings_file import read_settings

# Runs that differ only in these are samples of one experiment.
INCIDENTAL_SETTINGS = frozenset(
    {"seed", "eval_every", "eval_episodes", "checkpoint_every", "log_every", "logger"}
    | {"compile", "threads", "ray_address"}
)
# Settings that older runs lack, with the values that those runs were trained with.
IMPLIED_SETTINGS = {
    "activation": "relu",
    "layer_norm": False,
    "adam_betas": [0.9, 0.999],
    "adam_eps": 1e-8,
    "drop_time_outs": False,
    "tf32": True,
}
# A user's own parts. A label always shows them, since its recipe's name would mislead otherwise.
OWN_PARTS = ("actor", "critic", "loss", "env_kwargs")


@dataclass(frozen=True)
class RunRecord:
    """What a run's folder says about it."""

    path: Path
    settings: dict[str, Any]
    metrics: dict[str, np.ndarray]

    def series(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the steps at which `column` has a value, and those values."""
        if column not in self.metrics:
            return np.empty(0), np.empty(0)
        filled = np.isfinite(self.metrics[column])
        return self.metrics["step"][filled], self.metrics[column][filled]

    def has(self, column: str) -> bool:
        return self.series(column)[0].size > 0

    @property
    def return_column(self) -> str | None:
        return next(filter(self.has, ("eval_return", "episode_return")), None)

    @property
    def last_step(self) -> int:
        return int(self.series("step")[1].max(initial=0))

    @property
    def finished(self) -> bool:
        return self.last_step >= self.settings.get("steps", 0)


@dataclass(frozen=True)
class Group:
    """The runs of one experiment. `label` tells it from the others on its environment."""

    env: str
    label: str
    runs: list[RunRecord]

    def by_seed(self) -> list[list[RunRecord]]:
        """Return the runs that have a return. Those of one seed are not independent."""
        seeds = defaultdict(list)
        for run in self.runs:
            if run.return_column:
                seeds[str(run.settings.get("seed"))].append(run)
        return [seeds[seed] for seed in sorted(seeds)]


def find_runs(paths: Iterable[str | Path]) -> list[RunRecord]:
    """Read each run that is at or below one of `paths`, once."""
    folders: dict[Path, RunFolder] = {}
    for path in map(Path, paths):
        path = path.expanduser()
        found = [RunFolder(file.parent) for file in sorted(path.rglob("settings.toml"))]
        # Below `path`, a settings file with no metrics beside it is just a file.
        found = [folder for folder in found if folder.path == path or folder.metrics.exists()]
        if not found:
            reason = "holds no run" if path.is_dir() else "is not a folder"
            raise InputError(f"{path} {reason}. Give a run's folder, or a folder of runs.")
        folders |= {folder.path.resolve(): folder for folder in found}
    if not folders:
        raise InputError("A report needs at least one run folder.")
    return [_read_run(folder) for folder in folders.values()]


def _read_run(folder: RunFolder) -> RunRecord:
    settings = read_settings(folder.settings)
    if "env" not in settings or not isinstance(settings.get("steps", 0), int | float):
        raise InputError(
            f"{folder.settings} is not a run's: it needs an env, and a number for steps. "
            "Give only folders that `modularl-td3 train` wrote."
        )
    if "prefill" in settings:  # each run has its own copy
        settings["prefill"] = Path(str(settings["prefill"])).name
    metrics = read_metrics(folder.metrics) if folder.metrics.exists() else {}
    return RunRecord(folder.path, settings, metrics)


def group_runs(runs: Iterable[RunRecord]) -> list[Group]:
    experiments: list[dict[str, Any]] = []
    members = defaultdict(list)
    for run in runs:
        experiment = _experiment(run.settings)
        if experiment not in experiments:
            experiments.append(experiment)
        members[experiments.index(experiment)].append(run)
    groups = [
        Group(str(experiment["env"]), _label(experiment, experiments), members[index])
        for index, experiment in enumerate(experiments)
    ]
    return sorted(groups, key=lambda group: (group.env, group.label))


def _experiment(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in settings.items()
        if name not in INCIDENTAL_SETTINGS and value not in (IMPLIED_SETTINGS.get(name), {})
    }


def _label(experiment: dict[str, Any], experiments: list[dict[str, Any]]) -> str:
    def differs(name: str, other: dict[str, Any]) -> bool:
        # That another recipe lacks a setting goes without saying.
        comparable = name in other or other.get("recipe") == experiment.get("recipe")
        return comparable and other.get(name) != experiment[name]

    rivals = [other for other in experiments if other["env"] == experiment["env"]]
    differences = [
        text
        for name, value in sorted(experiment.items())
        if name in OWN_PARTS or (name != "recipe" and any(differs(name, other) for other in rivals))
        for text in _spelt_out(name, value)
    ]
    return " ".join([str(experiment.get("recipe", "td3")), *differences])


def _spelt_out(name: str, value: Any) -> list[str]:
    """A table's entries stand one by one, as in env_kwargs.g=3."""
    if isinstance(value, dict) and value:
        return [text for key in sorted(value) for text in _spelt_out(f"{name}.{key}", value[key])]
    return [f"{name}={value if isinstance(value, str) else _format_setting(value)}"]


def _format_setting(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), default=str, ensure_ascii=False)


def interquartile_mean(samples: np.ndarray, axis: int = 0) -> np.ndarray:
    """The mean without the lowest and the highest quarter; the plain mean below four samples."""
    return stats.trim_mean(samples, 0.25, axis=axis)


def bootstrap_interval(samples: np.ndarray, resamples: int = 9999) -> tuple[np.ndarray, np.ndarray]:
    """The 95% percentile interval of the interquartile mean of [seeds, ...], for 2+ seeds."""
    low, high = stats.bootstrap(
        (samples,),
        interquartile_mean,
        n_resamples=resamples,
        batch=500,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return low, high
