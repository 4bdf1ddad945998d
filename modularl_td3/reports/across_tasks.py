"""Each method's normalised scores on several tasks."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from modularl_td3.errors import InputError
from modularl_td3.reports.experiments import method_names
from modularl_td3.reports.run_groups import RETURNS, Group
from modularl_td3.suggestions import suggest


@dataclass(frozen=True)
class Method:
    label: str
    groups: list[Group]  # one for each task
    scores: list[np.ndarray]  # normalised, one array for each task


@dataclass(frozen=True)
class Comparison:
    methods: list[Method] = field(default_factory=list)
    scales: dict[str, tuple[float, float]] = field(default_factory=dict)  # an env's 0 and its 1
    notes: list[str] = field(default_factory=list)

    def normalised(self, env: str, score: Any) -> Any:
        zero, one = self.scales.get(env, (math.nan, math.nan))
        return (score - zero) / (one - zero)


def across_tasks(
    groups: Sequence[Group], reference: Mapping[str, Any] | None, lowest: bool
) -> Comparison:
    """Compare the methods that ran on every task. A higher normalised score is always better."""
    groups = [g for g in groups if g.metric == RETURNS[0]] or groups
    envs = list(dict.fromkeys(group.env for group in groups))
    if reference is not None:
        scales, how = _given_scales(reference, envs, lowest), "by the reference"
    elif len(envs) > 1:
        scales = {env: _range(groups, env, lowest) for env in envs}
        how = "from each task's worst seed, at 0, to its best, at 1 (see --reference)"
    if len(envs) < 2:
        return Comparison(scales={} if reference is None else scales)

    comparison = Comparison(scales=scales)
    names = method_names([(group.runs[0].settings, group.runs[0].label) for group in groups])
    tasks = list(dict.fromkeys(task for task, _ in names))
    by_method: dict[str, dict[str, Group]] = defaultdict(dict)
    for (task, method), group in zip(names, groups, strict=True):
        by_method[method][task] = group
    for label, own in by_method.items():
        if missing := [task for task in tasks if task not in own]:
            comparison.notes.append(f"{label} has no run on {missing[0]}, so no row for all tasks.")
            continue
        scores = [comparison.normalised(own[task].env, own[task].scores()) for task in tasks]
        comparison.methods.append(Method(label, [own[task] for task in tasks], scores))
    if comparison.methods:
        comparison.notes.append(
            f"Over all tasks, scores are normalised {how}, and seeds are resampled within each."
        )
    return comparison


def _range(groups: Sequence[Group], env: str, lowest: bool) -> tuple[float, float]:
    scores = np.concatenate([group.scores() for group in groups if group.env == env])
    low, high = float(scores.min()), float(scores.max())
    if low == high:  # every run is then in the middle
        low, high = low - max(1, abs(low)), high + max(1, abs(low))
    return (high, low) if lowest else (low, high)


def _given_scales(reference: Any, envs: list[str], lowest: bool) -> dict[str, tuple[float, float]]:
    if not isinstance(reference, Mapping):
        raise InputError(f"reference is {reference!r}, but must be like {{'Hopper-v5': 3226}}.")
    scales = {}
    for env in envs:
        if env not in reference:
            raise InputError(
                f"reference has no score for {env}. Add one. {suggest(env, map(str, reference))}"
            )
        ends = np.ravel(reference[env])
        ends = np.append(0, ends) if len(ends) == 1 else ends
        is_pair = ends.dtype.kind in "iuf" and len(ends) == 2 and np.isfinite(ends).all()
        if not (is_pair and (ends[1] < ends[0] if lowest else ends[1] > ends[0])):
            raise InputError(
                f"The reference for {env} is {reference[env]!r}. Give the score that counts as 1, "
                f"which must be {'below' if lowest else 'above'} 0, or a pair: a poor score that "
                "counts as 0, and a good one."
            )
        scales[env] = float(ends[0]), float(ends[1])
    return scales
