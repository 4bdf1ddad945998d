"""What a report says of each group: its score, its chance against a baseline and its best run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

from modularl_td3.errors import InputError
from modularl_td3.reports.across_tasks import Method
from modularl_td3.reports.run_groups import RETURNS, Group, RunRecord
from modularl_td3.reports.statistics import (
    bootstrap_interval,
    chance_of_beating,
    interquartile_mean,
    pooled_interquartile_mean,
    probability_of_improvement,
)

FEW_SEEDS = 5

Named = TypeVar("Named", Group, Method)


@dataclass(frozen=True)
class Summary:
    """A row of the table. Its fields are the columns of the CSV file."""

    env: str
    group: str
    metric: str
    seeds: int
    iqm: float
    low: float | None
    high: float | None
    baseline: str | None
    beats_baseline: float | None
    p_value: float | None
    unfinished: int
    best_run: str | None
    best_score: float | None
    beats_baseline_low: float | None = None
    beats_baseline_high: float | None = None


def summarise(groups: Sequence[Group], baseline: str | None, lowest: bool) -> list[Summary]:
    """Groups are rivals if they share an environment and a metric. The baseline is their first."""
    if baseline is not None and not any(_is_named(group, baseline) for group in groups):
        names = ", ".join(dict.fromkeys(repr(group.label) for group in groups))
        raise InputError(f"baseline is {baseline!r}, but the groups are {names}. Name one of them.")
    rows = []
    for _, members in groupby(groups, key=lambda group: (group.env, group.metric)):
        rivals = list(members)
        base = rivals[0] if baseline is None else _named(rivals, baseline)
        rows += [_summary(group, None if group is base else base, lowest) for group in rivals]
    return rows


def summarise_methods(methods: Sequence[Method], baseline: str | None) -> list[Summary]:
    """Return a row for each method, over all tasks."""
    base = None if not methods else methods[0] if baseline is None else _named(methods, baseline)
    rows = []
    for method in methods:
        seeds, rival = min(map(len, method.scores)), None if method is base else base
        iqm, low, high = pooled_interquartile_mean(method.scores)
        chances = probability_of_improvement(method.scores, rival.scores) if rival else (None,) * 3
        has_interval = rival is not None and min(seeds, *map(len, rival.scores)) > 1
        row = Summary(
            env=f"all {len(method.groups)} tasks",
            group=method.label,
            metric=f"normalised {method.groups[0].metric}",
            seeds=seeds,
            iqm=iqm,
            low=low if seeds > 1 else None,
            high=high if seeds > 1 else None,
            baseline=rival.label if rival else None,
            beats_baseline=chances[0],
            p_value=None,
            unfinished=sum(not run.finished for group in method.groups for run in group.runs),
            best_run=None,
            best_score=None,
            beats_baseline_low=chances[1] if has_interval else None,
            beats_baseline_high=chances[2] if has_interval else None,
        )
        rows.append(row)
    return rows


def caveats(
    runs: Sequence[RunRecord], groups: Sequence[Group], metric: str | None
) -> Iterator[str]:
    if any(1 < len(group.by_seed()) < FEW_SEEDS for group in groups):
        yield f"With fewer than {FEW_SEEDS} seeds, the interval understates the uncertainty."
    if {group.metric for group in groups} == {*RETURNS}:
        yield "Runs that were not evaluated stand apart, with their training return."
    for group in groups:
        for repeats in group.by_seed():
            if len(repeats) > 1:
                paths = ", ".join(str(run.path) for run in repeats)
                yield f"{paths} repeat seed {repeats[0].settings.get('seed')} and count as one."
        for run in group.runs:
            if not run.finished:
                yield (
                    f"{run.path} is unfinished, at step {run.last_step:,} of "
                    f"{run.limits[0]:,.0f}, and counts with its latest {group.metric}."
                )
            if (count := len(run.series(group.metric)[1])) < group.last:
                yield f"{run.path} has only {count} of the {group.last} values to average."
    for run in runs:
        if not run.column_for(metric):
            yield f"{run.path} has no {metric or 'return yet'} and is left out."


def _summary(group: Group, baseline: Group | None, lowest: bool) -> Summary:
    scores, sign = group.scores(), -1 if lowest else 1
    low, high = map(float, bootstrap_interval(scores)) if len(scores) > 1 else (None, None)
    chance, p_value = (
        chance_of_beating(sign * scores, sign * baseline.scores()) if baseline else (None, None)
    )
    best = max(group.runs, key=lambda run: sign * group.score(run))
    return Summary(
        env=group.env,
        group=group.label,
        metric=group.metric,
        seeds=len(scores),
        iqm=float(interquartile_mean(scores)),
        low=low,
        high=high,
        baseline=baseline.label if baseline else None,
        beats_baseline=chance,
        p_value=p_value,
        unfinished=sum(not run.finished for run in group.runs),
        best_run=str(best.path),
        best_score=group.score(best),
    )


def _named(rivals: Sequence[Named], name: str) -> Named | None:
    found = [g for g in rivals if g.label == name] or [g for g in rivals if _is_named(g, name)]
    if len(found) > 1:
        names = " and ".join(repr(group.label) for group in found)
        raise InputError(f"baseline is {name!r}, which fits {names}. Give one of those in full.")
    return found[0] if found else None


def _is_named(group: Group | Method, name: str) -> bool:
    """Some words of a name will do, such as tau=0.01."""
    return {*name.split()} <= {*group.label.split()}
