"""Returns after a number of steps: `td3-modern`, its ingredients, other kinds of task, and `td7`.

Run `python -m benchmarks.returns`. Finished runs are skipped and cut ones are resumed. Several
processes may share one output folder: each passes over the runs that another is writing.
"""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from benchmarks import RESULTS
from benchmarks.learning import Curve, read_curve, train_until
from benchmarks.tasks import SCORE_OF_ONE, TASKS, score
from modularl_td3.bench.harness import Report, number
from modularl_td3.console import console
from modularl_td3.errors import InputError

STEADY = 0.8  # of a run's best evaluation


@dataclass(frozen=True)
class Study:
    steps: int
    tasks: tuple[str, ...]
    variants: dict[str, dict[str, Any]]
    seeds: tuple[int, ...] = (0, 1, 2)
    eval_every: int = 5000


MODERN = {"recipe": "td3-modern"}
LEFT_OUT = {
    "nothing": {},
    "layer_norm": {"layer_norm": False},
    "normalize": {"normalize": False},
    "n_steps": {"n_steps": 1},
    "reward_size": {"reward_size": 0},
    "saturation_penalty": {"saturation_penalty": 0},
    "pessimism below 1": {"pessimism": 1},
    "lr_decay_updates": {"lr_decay_updates": 0},
    "average_updates": {"average_updates": 0},
}


def without(*ingredients: str) -> dict[str, dict[str, Any]]:
    return {f"without {name}": MODERN | LEFT_OUT[name] for name in ingredients}


StudyName = Literal["modern", "ingredients", "close-calls", "others", "td7"]
STUDIES = {
    "modern": Study(100_000, (*SCORE_OF_ONE, "plain-Ant"), {"td3-modern": MODERN}),
    # These runs choose the defaults, so they have seeds of their own.
    "ingredients": Study(
        60_000,
        ("Hopper", "Ant"),
        without(*LEFT_OUT),
        seeds=(10, 11),
        eval_every=60_000,
    ),
    # Two tasks do not settle whether these ingredients pay.
    "close-calls": Study(
        60_000,
        tuple(SCORE_OF_ONE),
        without("nothing", "layer_norm", "pessimism below 1"),
        seeds=(10, 11, 12),
        eval_every=60_000,
    ),
    "others": Study(
        40_000,
        ("LunarLander", "finger-spin", "motor-current"),
        {"td3-modern": MODERN, "td3": {"recipe": "td3"}},
        eval_every=40_000,
    ),
    "td7": Study(50_000, ("HalfCheetah",), {"td7": {"recipe": "td7"}}, eval_every=25_000),
}


def folder(out: Path, name: str, variant: str, task: str, seed: int) -> Path:
    return out / "returns-runs" / name / variant.replace(" ", "-") / task / str(seed)


def train_missing(name: str, out: Path) -> None:
    study = STUDIES[name]
    for seed, variant, task in product(study.seeds, study.variants, study.tasks):
        path = folder(out, name, variant, task, seed)
        if study.steps in read_curve(path):
            continue
        settings = study.variants[variant] | vars(TASKS[task]) | {"eval_every": study.eval_every}
        try:
            train_until(study.steps, path, seed=seed, threads=1, **settings)
        except InputError as error:
            console.print(f"Passing over {path}: {error}")


def tabulate(report: Report, name: str, out: Path) -> dict[str, dict[str, list[Curve]]]:
    """A row appears once all its seeds have finished."""
    study, rows = STUDIES[name], []
    curves: dict[str, dict[str, list[Curve]]] = {variant: {} for variant in study.variants}
    for task, variant in product(study.tasks, study.variants):
        runs = [read_curve(folder(out, name, variant, task, seed)) for seed in study.seeds]
        if all(study.steps in run for run in runs):
            curves[variant][task], last = runs, [run[study.steps] for run in runs]
            rows.append([task, variant, *map(number, [*last, np.mean(last)])])
    report.text(f"{name}: the mean return of 10 episodes after {study.steps:,} steps.")
    report.table(["Task", "Recipe", *(f"Seed {seed}" for seed in study.seeds), "Mean"], rows)
    for variant, by_task in curves.items():
        if SCORE_OF_ONE.keys() <= by_task.keys():
            scores = score({task: [run[study.steps] for run in by_task[task]] for task in by_task})
            scored = [run for task in SCORE_OF_ONE for run in by_task[task]]
            steady = sum(run[study.steps] >= STEADY * max(run.values()) for run in scored)
            report.text(
                f"{variant} scores {scores.mean():.2f}, by seed {np.round(scores, 2).tolist()}. In "
                f"{steady} of {len(scored)} runs the last evaluation has {STEADY:.0%} of the best."
            )
    return curves


def main(
    studies: tuple[StudyName, ...] = tuple(STUDIES), report: bool = False, out: Path = RESULTS
) -> None:
    """Train what is missing, on one thread, then tabulate every finished run in `out`.

    Args:
        studies: "others" needs gymnasium[box2d], shimmy[dm-control] and gym-electric-motor.
        report: train nothing.
        out: the folder for the runs, the tables and the JSON.
    """
    for name in () if report else studies:
        train_missing(name, out)
    summary = Report("returns", out, device="cpu", packages=["mujoco"])
    summary.finish(curves={name: tabulate(summary, name, out) for name in studies})


if __name__ == "__main__":
    tyro.cli(main)
