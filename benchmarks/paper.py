"""Learning with the settings of Fujimoto, van Hoof and Meger (2018), against their results.

Run `python -m benchmarks.paper`. Finished runs are skipped and cut ones are resumed. Several
processes may share one output folder: each passes over the runs that another is writing.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from matplotlib.figure import Figure

from benchmarks import RESULTS
from benchmarks.learning import Curve, curve_panels, legend_below, read_curve, train_until
from modularl_td3.bench.harness import Report, number
from modularl_td3.console import console
from modularl_td3.errors import InputError

SETTINGS = {
    "recipe": "td3",
    "hidden_sizes": (400, 300),
    "batch_size": 100,
    "lr": 1e-3,
    "eval_every": 5000,
    "eval_episodes": 10,
    "checkpoint_every": 5000,
    "backend": "gymnasium",
}


@dataclass(frozen=True)
class Task:
    steps: int
    warmup_steps: int
    # From the authors' learning curves at `steps`: the mean and spread of 10 seeds on the v1 task.
    published: float
    published_spread: float


TaskName = Literal["InvertedPendulum", "Reacher", "HalfCheetah"]
TASKS = {
    "InvertedPendulum": Task(25_000, 1000, 1000, 0),
    "Reacher": Task(50_000, 1000, -4.7, 0.5),
    "HalfCheetah": Task(100_000, 10_000, 5514, 554),
}


def finish_run(runs: Path, name: str, seed: int, **options: object) -> None:
    task, path = TASKS[name], runs / name / str(seed)
    if task.steps in read_curve(path):
        return
    settings = SETTINGS | {"seed": seed, "warmup_steps": task.warmup_steps} | options
    train_until(task.steps, path, f"{name}-v5", **settings)


def finished_curves(runs: Path) -> dict[str, dict[int, Curve]]:
    """Return every finished run by task and seed, whichever process trained it."""
    curves: dict[str, dict[int, Curve]] = {}
    for name, task in TASKS.items():
        for path in sorted(runs.glob(f"{name}/[0-9]*")):
            if task.steps in (curve := read_curve(path)):
                curves.setdefault(name, {})[int(path.name)] = curve
    return curves


def tabulate(report: Report, curves: dict[str, dict[int, Curve]]) -> None:
    seeds = sorted({seed for by_seed in curves.values() for seed in by_seed})
    rows = []
    for name, by_seed in curves.items():
        task = TASKS[name]
        scores = {seed: curve[task.steps] for seed, curve in by_seed.items()}
        mean = float(np.mean(list(scores.values())))
        published = f"{task.published:,g} ± {task.published_spread:g}"
        cells = [number(scores[seed]) if seed in scores else "–" for seed in seeds]
        rows.append([f"{name}-v5", f"{task.steps:,}", published, *cells, number(mean)])
    report.table(["Task", "Steps", "Published", *(f"Seed {seed}" for seed in seeds), "Mean"], rows)
    report.text(
        f"A score is the mean return of {SETTINGS['eval_episodes']} episodes at the last step. "
        "The published ones are means over 10 seeds on the v1 tasks."
    )


def plot(curves: dict[str, dict[int, Curve]]) -> Figure:
    figure, panels = curve_panels([f"{name}-v5" for name in curves], "evaluation return")
    for panel, (name, by_seed) in zip(panels, curves.items(), strict=True):
        task = TASKS[name]
        steps = sorted(set.intersection(*map(set, by_seed.values())))
        scores = np.array([[curve[step] for curve in by_seed.values()] for step in steps])
        panel.plot(steps, scores.mean(axis=1), color="C0", linewidth=2, label="our mean")
        panel.plot(steps, scores, color="C0", alpha=0.35, linewidth=1, label="one seed")
        panel.errorbar(
            task.steps,
            task.published,
            task.published_spread,
            fmt="D",
            color="C3",
            capsize=4,
            label="published (v1 task, 10 seeds)",
        )
        panel.set_xlim(left=0)
    legend_below(figure)
    return figure


def main(
    tasks: tuple[TaskName, ...] = tuple(TASKS),
    seeds: tuple[int, ...] = (0, 1, 2),
    report: bool = False,
    device: str = "cpu",
    threads: int = 1,
    out: Path = RESULTS,
) -> None:
    """Train with the paper's settings, then tabulate and plot every finished run in `out`.

    Args:
        tasks: the MuJoCo tasks to train on.
        seeds: the seeds to train with.
        report: train nothing.
        device: where the networks run.
        threads: PyTorch's threads. To use more cores, start more processes.
        out: the folder for the runs, the table, the JSON and the plot.
    """
    runs = out / "paper-runs"
    for name in () if report else tasks:
        for seed in seeds:
            try:
                finish_run(runs, name, seed, device=device, threads=threads)
            except InputError as error:
                console.print(f"Passing over {name}, seed {seed}: {error}")

    curves = finished_curves(runs)
    if not curves:
        raise SystemExit(f"{runs} holds no finished run.")
    summary = Report("paper", out, device=device, packages=["mujoco"])
    tabulate(summary, curves)
    summary.finish(settings=SETTINGS, curves=curves)
    plot(curves).savefig(out / "paper.png")


if __name__ == "__main__":
    tyro.cli(main)
