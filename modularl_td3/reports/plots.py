"""The report's two pictures. They use no pyplot, so they need no display and change no state."""

import itertools
import math
import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from modularl_td3.reports.run_groups import (
    Group,
    RunRecord,
    bootstrap_interval,
    interquartile_mean,
)

CURVE_POINTS = 200
COLORS = [f"C{index}" for index in range(10)]
LINE_STYLES = ["-", "--", ":", "-."]
COUNTERS = {"step", "seconds", "updates", "episodes"}
SHARES = {"saturated_actions", "support_edge", "sparsity"}
# Columns that are read against each other. Every other one gets a panel of its own.
SHARED_PANELS = {
    "episode_return": "return",
    "eval_return": "return",
    "q_value": "value",
    "target_value": "value",
}


def learning_curves(groups: list[Group]) -> Figure:
    """Draw a panel for each environment, with a curve and a band for each group."""
    groups = [group for group in groups if group.by_seed()]
    envs = list(dict.fromkeys(group.env for group in groups))
    longest_legend = max(sum(group.env == env for group in groups) for env in envs)
    figure, panels = _grid(len(envs), width=6.0, height=4.0 + 0.25 * longest_legend)
    figure.suptitle("Interquartile mean over seeds, with 95% bootstrap bands")

    # A label keeps its look from panel to panel.
    looks = itertools.cycle(itertools.product(LINE_STYLES, COLORS))
    look = dict(zip(dict.fromkeys(group.label for group in groups), looks, strict=False))
    for env, panel in zip(envs, panels, strict=True):
        for group in groups:
            if group.env == env:
                _draw_group(panel, group, *look[group.label])
        panel.set_title(env, parse_math=False)
        panel.set_ylabel("return")
        _legend(panel, loc="upper left", bbox_to_anchor=(0, -0.16))
    return figure


def diagnostics(run: RunRecord, title: str) -> Figure:
    """Draw every column of one run that has values."""
    columns: dict[str, list[str]] = {}
    for column in sorted(run.metrics, key=lambda name: name == "steps_per_second"):
        if column not in COUNTERS and run.has(column):
            columns.setdefault(SHARED_PANELS.get(column, column), []).append(column)

    figure, panels = _grid(len(columns), width=4.4, height=3.1)
    figure.suptitle(title, parse_math=False)
    for (name, shown), panel in zip(columns.items(), panels, strict=True):
        for column in shown:
            steps, values = run.series(column)
            marker = "." if len(steps) < 30 else ""
            panel.plot(steps, values, label=column, marker=marker, linewidth=1.2)
        panel.set_title(name, parse_math=False)
        panel.set_xlim(0, 1.02 * max(run.last_step, 1))
        if name in SHARES:
            panel.set_ylim(-0.02, 1.02)
        if shown != [name]:
            _legend(panel)
        lowest, highest = np.percentile(run.series(shown[0])[1], [0, 100])
        if name.startswith("loss") and 0 < 100 * lowest < highest:
            panel.set_yscale("log")
    return figure


def seed_curves(group: Group) -> tuple[np.ndarray, np.ndarray]:
    """Return steps [points] and returns [seeds, points], masked where a seed has no data."""
    series = [
        [run.series(run.return_column or "") for run in repeats] for repeats in group.by_seed()
    ]
    logged = [steps for repeats in series for steps, _ in repeats]
    grid = np.unique(np.concatenate(logged))
    if len(grid) > CURVE_POINTS:
        ends = [steps[end] for steps in logged for end in (0, -1)]
        grid = np.union1d(np.linspace(grid[0], grid[-1], CURVE_POINTS), ends)
    curves = [
        np.ma.masked_invalid([np.interp(grid, *run, left=np.nan, right=np.nan) for run in repeats])
        for repeats in series
    ]
    return grid, np.ma.stack([repeats.mean(axis=0) for repeats in curves])


def _draw_group(panel: Axes, group: Group, line_style: str, color: str) -> None:
    steps, curves = seed_curves(group)
    middle, low, high = np.full((3, len(steps)), np.nan)
    # Runs may end at different steps, so each stretch is estimated from the seeds that cover it.
    covered = ~np.ma.getmaskarray(curves)
    for seeds in np.unique(covered, axis=1).T:
        stretch = (covered == seeds[:, None]).all(axis=0)
        samples = np.asarray(curves)[seeds][:, stretch]
        if len(samples) > 0:
            middle[stretch] = interquartile_mean(samples)
        if len(samples) > 1:
            low[stretch], high[stretch] = bootstrap_interval(samples, resamples=1000)

    sources = " and ".join(sorted({run.return_column for run in group.runs if run.return_column}))
    unfinished = "" if all(run.finished for run in group.runs) else ", unfinished"
    label = f"{group.label} (n={len(curves)}, {sources}{unfinished})"
    panel.plot(
        steps,
        middle,
        color=color,
        linestyle=line_style,
        marker="." if len(steps) < 30 else "",
        label=textwrap.fill(label, 70),
    )
    panel.fill_between(steps, low, high, color=color, alpha=0.2, linewidth=0)


def _legend(panel: Axes, **place: Any) -> None:
    """Labels stay as typed: Matplotlib would read $ as mathematics and hide what starts with _."""
    legend = panel.legend(
        panel.lines, [""] * len(panel.lines), frameon=False, fontsize="small", **place
    )
    for text, line in zip(legend.get_texts(), panel.lines, strict=True):
        text.set(text=line.get_label(), parse_math=False)


def _grid(count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(width * columns, height * rows), dpi=130, layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in panels:
        panel.set_xlabel("environment steps")
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels
