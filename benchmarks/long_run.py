"""Whether a long run keeps its memory and its speed, and what its checkpoints cost.

Run `python -m benchmarks.long_run`.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
import tyro

from benchmarks import RESULTS
from benchmarks.replay import transitions
from modularl_td3 import Run, TD3Recipe, train
from modularl_td3.bench.harness import (
    Report,
    interleave,
    ratio,
    resident_memory,
    seconds_per_call,
    spread,
)
from modularl_td3.storage.metrics_file import read_metrics
from modularl_td3.training.loop import Loop

UPDATES = 50


@contextmanager
def timed_saves() -> Iterator[list[float]]:
    seconds, save = [], Loop._save

    def timed(loop: Loop) -> None:
        start = time.perf_counter()
        save(loop)
        seconds.append(time.perf_counter() - start)

    with mock.patch.object(Loop, "_save", timed):
        yield seconds


def measure_ageing(report: Report, rows: int, runs: Path) -> dict[str, Any]:
    """A young run of the same settings is timed in turns with the old one."""
    pendulum = partial(train, "Pendulum-v1", buffer_size=rows)
    young = pendulum(steps=2000, out=runs / "young")
    memory = {}

    def note_memory(run: Run) -> None:
        if run.step in (rows, 10 * rows):
            memory[run.step] = resident_memory()

    with timed_saves() as saves:
        old = pendulum(steps=10 * rows, out=runs / "old", callback=note_memory)
    run_seconds = read_metrics(old.path / "metrics.csv")["seconds"][-1]

    def seconds_per_update(run: Run) -> float:
        learn = partial(run.learner.learn, run.replay_buffer, UPDATES)
        return seconds_per_call(learn, seconds=0.1) / UPDATES

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in those runs
    seconds = interleave(
        {run.step: partial(seconds_per_update, run) for run in (young, old)}, rounds=15
    )
    torch.set_num_threads(threads)

    early, late = (spread(samples, scale=1e3) for samples in seconds.values())
    full, last = memory.values()
    report.table(
        [f"Pendulum-v1, its preset, a buffer of {rows:,}", "Early", f"At {old.step:,} steps"],
        [
            [f"MB resident (early: at {rows:,} steps)", f"{full / 1e6:.0f}", f"{last / 1e6:.0f}"],
            [f"ms per update (early: at {young.step:,} steps)", early, late],
        ],
    )
    report.result("Growth of memory", 100 * (last / full - 1), unit="%")
    slowdown = ratio(seconds[old.step], seconds[young.step])
    report.result("A late update, against an early one", slowdown)
    report.result("Checkpoints' share of that run", 100 * sum(saves) / run_seconds, unit="%")
    return {"resident_bytes": memory, "seconds_per_update": seconds, "seconds_per_save": saves}


def measure_full_checkpoint(report: Report, runs: Path) -> dict[str, float]:
    """The dearest checkpoint that the defaults give: one with a full buffer."""
    rows = transitions(TD3Recipe.buffer_size or 0)[0]
    with timed_saves() as saves:
        run = train(
            "HalfCheetah-v5",
            steps=4000,
            warmup_steps=0,
            eval_every=0,
            prefill=rows,
            out=runs / "full",
        )
    rate = median(read_metrics(run.path / "metrics.csv")["steps_per_second"][1:])
    interval = TD3Recipe().derived(num_envs=1)["checkpoint_every"] / rate
    report.text(
        f"With the defaults on HalfCheetah-v5 and a full buffer, a checkpoint takes "
        f"{max(saves):.2f} s. At {rate:.0f} steps a second, one falls due every {interval:.0f} s."
    )
    report.result("That checkpoint's share", 100 * max(saves) / interval, unit="%")
    return {"seconds_per_save": max(saves), "steps_per_second": rate}


def main(rows: int = 30_000, out: Path = RESULTS) -> None:
    """Train for ten times the `rows` of the buffer, which must be a multiple of 50."""
    if rows < 1000 or rows % 50:
        raise SystemExit(f"--rows is {rows}, but must be a multiple of 50 from 1,000 up.")
    report = Report("long_run", out, packages=["mujoco"])
    with TemporaryDirectory(dir=out) as runs:  # on a disk, which /tmp need not be
        report.finish(
            ageing=measure_ageing(report, rows, Path(runs)),
            full_checkpoint=measure_full_checkpoint(report, Path(runs)),
        )


if __name__ == "__main__":
    tyro.cli(main)
