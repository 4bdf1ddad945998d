"""The report's two pictures. They use no pyplot, so they need no display and change no state."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, ScalarFormatter

from modularl_td3.console import printable
from modularl_td3.reports.across_tasks import Method
from modularl_td3.reports.experiments import name_among, task_of
from modularl_td3.reports.run_groups import Group, RunRecord
from modularl_td3.reports.statistics import (
    bootstrap_interval,
    interquartile_mean,
    performance_profile,
)

X_LABELS = {"step": "steps", "seconds": "wall time in seconds"}
CURVE_POINTS = 200
COLORS = [f"C{index}" for index in range(10)]
LINE_STYLES = ["-", "--", ":", "-."]
COUNTERS = {"step", "seconds", "updates", "episodes"}
SHARES = {"saturated_actions", "support_edge", "sparsity", "eval_success_rate"}
# Columns that are read against each other. Every other one gets a panel of its own.
SHARED_PANELS = {
    "episode_return": "return",
    "eval_return": "return",
    "q_value": "value",
    "target_value": "value",
}


def learning_curves(groups: list[Group], x: str = "step", methods: Sequence[Method] = ()) -> Figure:
    """Draw a panel for each environment and metric, and the performance profile of `methods`."""
    rivals: dict[tuple[str, str], list[Group]] = {}
    for group in groups:
        rivals.setdefault((group.env, group.metric), []).append(group)
    longest_legend = max(map(len, rivals.values()))
    figure, panels = _grid(
        len(rivals) + bool(methods), x, width=6.0, height=4.0 + 0.25 * longest_legend
    )
    if any(len(group.by_seed()) > 1 for group in groups):
        figure.suptitle("Interquartile mean over seeds, with 95% bootstrap bands")

    # A label keeps its look from panel to panel.
    looks = itertools.cycle(itertools.product(LINE_STYLES, COLORS))
    labels = [group.label for group in groups] + [method.label for method in methods]
    look = dict(zip(dict.fromkeys(labels), looks, strict=False))
    if methods:
        _draw_profiles(panels.pop(), methods, look)
    for ((env, metric), shown), panel in zip(rivals.items(), panels, strict=True):
        for group in shown:
            _draw_group(panel, group, x, *look[group.label])
        averaged = f", mean of the last {shown[0].last}" if shown[0].last > 1 else ""
        panel.set_title(printable(env), parse_math=False)
        panel.set_ylabel(printable(metric) + averaged, parse_math=False)
        _legend(panel, loc="upper left", bbox_to_anchor=(0, -0.16))
    return figure


def diagnostics(run: RunRecord, x: str = "step") -> Figure:
    """Draw every column of one run that has values."""
    name = name_among(run.settings, [], run.label)
    title = f"{task_of(run.settings)}, {name}, seed {run.settings.get('seed')}"
    columns: dict[str, list[str]] = {}
    for column in sorted(run.metrics, key=lambda name: name == "steps_per_second"):
        if column not in COUNTERS and run.has(column):
            columns.setdefault(SHARED_PANELS.get(column, column), []).append(column)

    figure, panels = _grid(len(columns), x, width=4.4, height=3.1)
    figure.suptitle(printable(title), parse_math=False)
    for (name, shown), panel in zip(columns.items(), panels, strict=True):
        for column in shown:
            steps, values = run.series(column, x)
            marker = "." if len(steps) < 30 else ""
            panel.plot(steps, values, label=column, marker=marker, linewidth=1.2)
        panel.set_title(printable(name), parse_math=False)
        panel.set_xlim(0, 1.02 * run.series(x)[1].max(initial=1))
        if name in SHARES:
            panel.set_ylim(-0.02, 1.02)
        if shown != [name]:
            _legend(panel)
        lowest, highest = np.percentile(run.series(shown[0])[1], [0, 100])
        if name.startswith("loss") and 0 < 100 * lowest < highest:
            panel.set_yscale("log")
    return figure


def seed_curves(group: Group, x: str) -> tuple[np.ndarray, np.ndarray]:
    """Return places [points] and values [seeds, points], from where every run has a value.

    A run that has ended keeps its last value, so the curves end in the scores of the table.
    """
    series = [[group.curve(run, x) for run in repeats] for repeats in group.by_seed()]
    logged = [places for repeats in series for places, _ in repeats]
    grid = np.unique(np.concatenate(logged))
    grid = grid[grid >= max(places[0] for places in logged)]
    if len(grid) > CURVE_POINTS:
        grid = np.linspace(grid[0], grid[-1], CURVE_POINTS)
    curves = [np.mean([np.interp(grid, *run) for run in repeats], axis=0) for repeats in series]
    return grid, np.stack(curves)


def _draw_group(panel: Axes, group: Group, x: str, line_style: str, color: str) -> None:
    steps, curves = seed_curves(group, x)
    middle = interquartile_mean(curves)
    unfinished = "" if all(run.finished for run in group.runs) else ", unfinished"
    label = f"{printable(group.label)} (n={len(curves)}{unfinished})"
    panel.plot(
        steps,
        middle,
        color=color,
        linestyle=line_style,
        marker="." if len(steps) < 30 else "",
        label=textwrap.fill(label, 70),
    )
    if len(curves) > 1:
        panel.fill_between(steps, *bootstrap_interval(curves), color=color, alpha=0.2, linewidth=0)


def _draw_profiles(panel: Axes, methods: Sequence[Method], look: dict[str, Any]) -> None:
    scores = np.concatenate([one for method in methods for one in method.scores])
    ends = [min(0, scores.min()) - 0.01, scores.max() + 0.01]
    for method in methods:
        thresholds = np.unique(np.concatenate([ends, *method.scores]))  # where the share drops
        line_style, color = look[method.label]
        shares, (low, high) = performance_profile(method.scores, thresholds)
        label = textwrap.fill(printable(method.label), 70)
        panel.step(thresholds, shares, where="post", color=color, linestyle=line_style, label=label)
        panel.fill_between(thresholds, low, high, step="post", color=color, alpha=0.2, linewidth=0)
    panel.set(title="Performance profile", xlabel="normalised score", ylabel="share of runs above")
    panel.xaxis.set(major_locator=MaxNLocator(6), major_formatter=ScalarFormatter())
    _legend(panel, loc="upper left", bbox_to_anchor=(0, -0.16))


def _legend(panel: Axes, **place: Any) -> None:
    """Labels stay as typed: Matplotlib would read $ as mathematics and hide what starts with _."""
    legend = panel.legend(
        panel.lines, [""] * len(panel.lines), frameon=False, fontsize="small", **place
    )
    for text, line in zip(legend.get_texts(), panel.lines, strict=True):
        text.set(text=line.get_label(), parse_math=False)


def _grid(count: int, x: str, width: float, height: float) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(width * columns, height * rows), dpi=130, layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in panels:
        panel.set_xlabel(X_LABELS[x])
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels
