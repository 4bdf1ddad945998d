"""A whole default Pendulum run, timed from the start of its process to the exit."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.peers.worker import WorkerError, cache_variables, thread_variables
from benchmarks.peers.workload import CONTENDERS, DEFAULT_RUN, Job
from modularl_td3.bench.harness import Report, number, ratio, spread
from modularl_td3.console import console
from modularl_td3.storage.metrics_file import read_metrics
from modularl_td3.storage.settings_file import read_settings

ENTRANTS = ("ours", "sbx", "sb3")
CACHES = {"cold": "an empty cache", "warm": "a warm cache"}


@dataclass
class Runs:
    """By the state of the cache, one value a round."""

    seconds: dict[str, list[float]] = field(default_factory=dict)
    final_returns: dict[str, list[float]] = field(default_factory=dict)


def measure(
    names: Sequence[str], device: str, *, steps: int, rounds: int, logs: Path
) -> dict[str, Runs]:
    """Whoever compiles runs twice a round on one cache. The others, far slower, run just once."""
    results = {name: Runs() for name in ENTRANTS if name in names}
    for index in range(rounds):
        for name, runs in results.items():
            starts = list(CACHES) if CONTENDERS[name].compiles else ["cold"] * (index == 0)
            with TemporaryDirectory() as cache:
                for start in starts:
                    console.print(f"first run: {CONTENDERS[name].label}, {start}")
                    log = logs / f"{name}-first-run-{start}.log"
                    seconds, score = _run(name, device, steps, Path(cache), log)
                    runs.seconds.setdefault(start, []).append(seconds)
                    runs.final_returns.setdefault(start, []).append(score)
    return results


def add_results(report: Report, results: dict[str, Runs], steps: int) -> None:
    rows = []
    for name, runs in results.items():
        times = [spread(runs.seconds[at]) if at in runs.seconds else "–" for at in CACHES]
        rows.append([CONTENDERS[name].label, *times, number(runs.final_returns["cold"][0])])
    columns = [f"Seconds from {cache}" for cache in CACHES.values()]
    report.table([f"A default Pendulum-v1 run, {steps:,} steps", *columns, "Final return"], rows)
    report.text(
        "A run is the whole process, with its evaluations and saving. The peers have our preset, "
        "Gymnasium's env and one thread. As SBX ships it keeps no cache, so every run is cold."
    )
    if "ours" not in results:
        return
    for start, cache in CACHES.items():
        ours = results["ours"].seconds[start]
        for peer in (name for name in results if name != "ours"):
            label, theirs = CONTENDERS[peer].label, results[peer].seconds
            name = f"Wall time of that run from {cache}, against {label}"
            report.result(name, ratio(ours[: len(theirs["cold"])], theirs["cold"]))
            if start == "warm" and start in theirs:
                report.result(f"{name} with JAX's cache warm", ratio(ours, theirs[start]))


def _run(name: str, device: str, steps: int, cache: Path, log: Path) -> tuple[float, float]:
    """Return the seconds, and the mean return of the last evaluation."""
    variables = os.environ | cache_variables(cache)
    with TemporaryDirectory() as out, log.open("w") as output:
        if name == "ours":
            command = ["modularl_td3", "train", DEFAULT_RUN["env"], "--out", out]
            command += ["--device", device]
            command += [] if steps == DEFAULT_RUN["steps"] else ["--steps", str(steps)]
        else:
            variables |= thread_variables(1)
            job = Job(name, "small", device, threads=1)
            command = [f"benchmarks.peers.{job.contender.module}", job.to_json(), str(steps), out]
        start = time.perf_counter()
        process = subprocess.run(
            [sys.executable, "-m", *command], stdout=output, stderr=output, env=variables
        )
        seconds = time.perf_counter() - start
        if process.returncode:
            raise WorkerError(f"{CONTENDERS[name].label} failed. Its output is in {log}.")
        if name == "ours":
            require_same_work(read_settings(Path(out, "settings.toml")), steps)
        return seconds, read_metrics(Path(out, "metrics.csv"))["eval_return"][-1]


def require_same_work(ours: dict[str, object], steps: int) -> None:
    for name, theirs in (DEFAULT_RUN | {"steps": steps}).items():
        if ours[name] != theirs:
            raise WorkerError(
                f"Our default run has {name} {ours[name]}, but the peers get {theirs}. "
                "Update DEFAULT_RUN in benchmarks/peers/workload.py."
            )
