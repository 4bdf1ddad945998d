"""The table and the plot of return against wall time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.learning import curve_panels, legend_below
from benchmarks.tasks import SCORE_OF_ONE, score
from modularl_td3.bench.harness import Report, number
from modularl_td3.recipes.catalog import RECIPES

ByTask = dict[str, list[dict[str, Any]]]  # one run a seed


def column(runs: list[dict[str, Any]], name: str) -> np.ndarray:
    """[seeds, marks]"""
    return np.array([[row[name] for row in run["rows"]] for run in runs])


def scores(by_task: ByTask) -> np.ndarray:
    return score({task: column(runs, "return") for task, runs in by_task.items()})


def seconds(by_task: ByTask) -> np.ndarray:
    return np.mean([column(runs, "seconds") for runs in by_task.values()], axis=(0, 1))


def add_results(report: Report, runs: dict[str, ByTask], seeds: Sequence[int]) -> None:
    rows = []
    for name, by_task in runs.items():
        last = [", ".join(map(number, column(one, "return")[:, -1])) for one in by_task.values()]
        steps = np.mean([column(one, "step")[:, -1] for one in by_task.values()])
        rows.append([name, number(steps), *last, f"{scores(by_task)[:, -1].mean():.2f}"])
    report.table(["Contender", "Steps", *SCORE_OF_ONE, "Score"], rows)
    shares = [run["share_of_core"] for by in runs.values() for one in by.values() for run in one]
    report.text(
        f"The last evaluation of seeds {', '.join(map(str, seeds))}. "
        f"Each run had at least {min(shares):.0%} of its core."
    )
    curves = {name: scores(by_task).mean(0) for name, by_task in runs.items()}
    ranked = sorted(curves, key=lambda name: -curves[name][-1])
    ours = next(name for name in ranked if name in RECIPES)
    peer = next(name for name in ranked if name not in RECIPES)
    reached = seconds(runs[ours])[curves[ours] >= curves[peer][-1]]
    if len(reached):
        name = f"Time to {ours}'s first evaluation above {peer}'s last, as a share of its time"
        report.result(name, reached[0] / seconds(runs[peer])[-1], unit="")
    else:
        report.text(f"{ours} does not reach the last score of {peer}.")


def plot(runs: dict[str, ByTask]) -> Figure:
    figure, panels = curve_panels(["Score", *SCORE_OF_ONE], "share of TD3's 1M-step return")
    figure.set_size_inches(13, 3.4)
    panels[1].set_ylabel("return")
    for name, by_task in runs.items():
        curves = [scores(by_task), *(column(one, "return") for one in by_task.values())]
        for panel, curve in zip(panels, curves, strict=True):
            (line,) = panel.plot(
                seconds(by_task), curve.mean(0), label=name.replace("SBX-", "SBX ")
            )
            band = {"color": line.get_color(), "alpha": 0.15, "linewidth": 0}
            panel.fill_between(seconds(by_task), curve.min(0), curve.max(0), **band)
    for panel in panels:
        panel.set_xlabel("seconds on one core")
        panel.set_xlim(left=0)
    legend_below(figure)
    return figure
