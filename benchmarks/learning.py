"""What the learning benchmarks share: runs that go on where they stopped, and their plots' look."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

import modularl_td3
from modularl_td3.storage.folder import RunFolder
from modularl_td3.storage.metrics_file import read_metrics

Curve = dict[int, float]  # the mean return of an evaluation, by step


def read_curve(path: Path) -> Curve:
    file = RunFolder(path).metrics
    if not file.exists():
        return {}
    metrics = read_metrics(file)
    rows = zip(metrics["step"], metrics["eval_return"], strict=True)
    return {int(step): float(score) for step, score in rows if np.isfinite(score)}


def train_until(steps: int, path: Path, env: str, **settings: Any) -> Any:
    """Start the run in `path`, or go on from its checkpoint. No preset changes the settings."""
    if RunFolder(path).is_run():
        return modularl_td3.resume(path, steps=steps)
    return modularl_td3.train(env, steps=steps, out=path, preset=False, **settings)


def curve_panels(titles: list[str], ylabel: str, **layout: Any) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(max(6, 4.2 * len(titles)), 3.8), dpi=150, layout="constrained")
    panels = list(figure.subplots(1, len(titles), squeeze=False, **layout)[0])
    for panel, title in zip(panels, titles, strict=True):
        panel.set(title=title, xlabel="environment steps")
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel(ylabel)
    return figure, panels


def legend_below(figure: Figure) -> None:
    entries = {
        label: handle
        for panel in figure.axes
        for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=4, frameon=False)
