"""Run `python -m benchmarks.peers`. It needs the `bench` extra, and an otherwise idle machine."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args

import tyro

from benchmarks import RESULTS
from benchmarks.peers import first_run, user_loop
from benchmarks.peers.products import best_rate
from benchmarks.peers.race import Race, Result
from benchmarks.peers.results import TIMINGS, add_ratios, add_table, plot
from benchmarks.peers.worker import WorkerError
from benchmarks.peers.workload import CONTENDERS, DEFAULT_RUN, SIZES, ContenderName, SizeName
from modularl_td3.bench.harness import Report, hardware

Part = Literal["update", "run", "startup", "first-run", "user-loop"]
QUICK_STEPS = 1500


def main(
    device: str = "cpu",
    sizes: tuple[SizeName, ...] = tuple(SIZES),
    contenders: tuple[ContenderName, ...] = tuple(CONTENDERS),
    measure: tuple[Part, ...] = get_args(Part),
    rounds: int = 9,
    first_runs: int = 3,
    quick: bool = False,
    out: Path = RESULTS,
) -> None:
    """Time this package's TD3 beside its peers.

    Args:
        device: where the networks run. The peers' environments are Gymnasium's, on the CPU.
        sizes: the tasks and networks of "update", "run" and "startup".
        contenders: who takes part. Each has its best thread count probed, but compiled TorchRL
            and ours without a compiler take that of their eager twin if it takes part.
        measure: "update" is the time per update, and "run" the steps per second of training.
            "startup" adds cold and warm starts, and peak memory. Without it, what is compiled
            is kept in the output folder for the next time, as compiled TorchRL's always is.
            "first-run" is the wall time of a whole default Pendulum run, for ours, sbx and sb3.
            "user-loop" is the loss in a loop of one's own, for torchrl-eager, ours-eager and ours.
        rounds: how many times each contender is timed.
        first_runs: the same for "first-run". Stable-Baselines3 runs in the first round only.
        quick: do at most three short rounds, and one short first run: a check that it works.
        out: the folder for the tables, the JSON, the plot and the contenders' logs.
    """
    for part, entrants in {"first-run": first_run.ENTRANTS, "user-loop": user_loop.LOSSES}.items():
        if part in measure and not set(entrants) & set(contenders):
            sys.exit(
                f"{part} needs one of {', '.join(entrants)}. Change --measure or --contenders."
            )
    packages = [package for name in contenders for package in CONTENDERS[name].packages]
    report = Report("peers", out, device=device, packages=packages)
    logs = out / "peers-logs"
    logs.mkdir(exist_ok=True)
    timings = [timing for timing in TIMINGS if timing in measure]
    rounds, seconds = (min(rounds, 3), 0.1) if quick else (rounds, 0.5)
    records: dict[str, object] = {}
    failures = []

    if timings or "startup" in measure:
        results, rate = {}, 0.0
        with TemporaryDirectory() as folder:
            empty = Path(folder) if "startup" in measure else None
            for size in sizes:
                race = Race(
                    size, device, timings, rounds, seconds, out / "peers-cache", empty, logs
                )
                results[size] = race.run(contenders)
                rate = max(rate, best_rate(device, seconds=seconds / 10))
                absent = [name for name in contenders if name not in results[size]]
                failures += [f"{name} ({size}) did not start. See {logs}." for name in absent]
        results = {size: by_name for size, by_name in results.items() if by_name}
        records |= _add_races(report, results, rate, measure)
        if timings and results:
            plot(results, timings[-1], hardware(device)).savefig(out / "peers.png")

    if "first-run" in measure:
        steps, repeats = (QUICK_STEPS, 1) if quick else (DEFAULT_RUN["steps"], first_runs)
        try:
            runs = first_run.measure(contenders, device, steps=steps, rounds=repeats, logs=logs)
        except WorkerError as error:
            failures.append(str(error))
        else:
            first_run.add_results(report, runs, steps)
            records["first_run"] = {name: asdict(one) for name, one in runs.items()}

    if "user-loop" in measure:
        loops = user_loop.measure(contenders, device, rounds=rounds, seconds=seconds)
        user_loop.add_results(report, loops)
        records["user_loop"] = loops

    report.text(
        "Times are medians over interleaved rounds, with the lowest and highest in brackets. "
        "Ratios are medians of the ratios within rounds."
    )
    report.finish(**records)
    if failures:
        sys.exit("\n".join(failures))


def _add_races(
    report: Report, results: dict[str, dict[str, Result]], rate: float, measure: Sequence[str]
) -> dict[str, object]:
    for size, by_name in results.items():
        add_table(report, size, by_name, rate)
        add_ratios(report, size, by_name)
    report.text(f"The best float32 rate of matrix multiplication was {rate / 1e9:,.0f} GFLOP/s.")
    if "startup" in measure:
        report.text(
            "Start-up runs from the start of the process to the first chunk learned. A contender "
            "that compiles nothing has one figure. Memory leaves out the C++ compiler's processes."
        )
    plain = {
        size: {name: asdict(result) for name, result in by_name.items()}
        for size, by_name in results.items()
    }
    return {"flops_per_second": rate, "results": plain}


if __name__ == "__main__":
    tyro.cli(main)
