"""Run `python -m benchmarks.peers`. It needs the `bench` extra, and an otherwise idle machine."""

import sys
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import tyro

from benchmarks.harness import RESULTS, Report, hardware
from benchmarks.peers.products import best_rate
from benchmarks.peers.race import Race
from benchmarks.peers.results import TIMINGS, add_table, add_targets, plot
from benchmarks.peers.workload import CONTENDERS, SIZES, ContenderName, SizeName


def main(
    device: str = "cpu",
    sizes: tuple[SizeName, ...] = tuple(SIZES),
    contenders: tuple[ContenderName, ...] = tuple(CONTENDERS),
    measure: tuple[Literal["update", "run", "startup"], ...] = ("update", "run", "startup"),
    rounds: int = 9,
    quick: bool = False,
    out: Path = RESULTS,
) -> None:
    """Time this package's TD3 beside its peers, each in a process of its own.

    Args:
        device: where the networks run. The environments are Gymnasium's, on the CPU.
        sizes: the tasks and networks.
        contenders: who takes part. Each has its best thread count probed, but compiled TorchRL
            takes that of eager TorchRL if both take part.
        measure: "update" is the time per update, and "run" the steps per second of training.
            "startup" adds cold and warm starts, and peak memory. Without it, what is compiled
            is kept in the output folder for the next time.
        rounds: how many times each contender is timed.
        quick: shorten each round from 0.5 s to 0.1 s, and do at most three: a check that it works.
        out: the folder for the tables, the JSON, the plot and the contenders' logs.
    """
    packages = [package for name in contenders for package in CONTENDERS[name].packages]
    report = Report("peers", out, device=device, packages=packages)
    logs = out / "peers-logs"
    logs.mkdir(exist_ok=True)
    timings = [timing for timing in TIMINGS if timing in measure]
    cold = "startup" in measure
    rounds, round_seconds = (min(rounds, 3), 0.1) if quick else (rounds, 0.5)

    results, rate = {}, 0.0
    with TemporaryDirectory() as empty:
        caches = Path(empty) if cold else out / "peers-cache"
        for size in sizes:
            race = Race(size, device, timings, cold, rounds, round_seconds, caches, logs)
            results[size] = race.run(contenders)
            rate = max(rate, best_rate(device, seconds=round_seconds / 10))
    missing = [
        f"{name} ({size})" for size in sizes for name in contenders if name not in results[size]
    ]
    results = {size: by_name for size, by_name in results.items() if by_name}

    for size, by_name in results.items():
        add_table(report, size, by_name, rate)
        add_targets(report, size, by_name, rate)
    report.text(
        f"Medians over {rounds} interleaved rounds, with the lowest and highest in brackets. "
        f"The best float32 matrix-product rate was {rate / 1e9:,.0f} GFLOP/s."
    )
    if cold:
        report.text(
            "Start-up runs from the start of the process to the first chunk learned. A contender "
            "that compiles nothing has one figure. Memory leaves out the C++ compiler's processes."
        )
    report.finish(
        flops_per_second=rate,
        results={
            size: {name: asdict(result) for name, result in by_name.items()}
            for size, by_name in results.items()
        },
    )
    if timings and results:
        plot(results, timings[-1], hardware(device)).savefig(out / "peers.png")
    if missing:
        sys.exit(f"These did not start: {', '.join(missing)}. Their output is in {logs}.")


if __name__ == "__main__":
    tyro.cli(main)
