"""Return against wall time on four tasks, from the start of a process with an empty cache.

Run `python -m benchmarks.wall_time` on a quiet Linux machine. Runs go side by side, each on a core
of its own. Finished runs are skipped, and a cut one starts again.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory

import tyro

from benchmarks import RESULTS
from benchmarks.peers.worker import WorkerError, cache_variables, thread_variables
from benchmarks.tasks import SCORE_OF_ONE
from benchmarks.wall_time.entrant import CONTENDERS
from benchmarks.wall_time.results import add_results, plot
from modularl_td3.bench.harness import Report
from modularl_td3.console import console


def run_on(core: int, path: Path, **job: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    log = path.with_suffix(".log")
    with TemporaryDirectory() as cache, log.open("w") as output:
        variables = os.environ | cache_variables(Path(cache)) | thread_variables(1)
        arguments = json.dumps(job | {"out": str(path), "started": time.time()})
        command = [sys.executable, "-m", "benchmarks.wall_time.entrant", arguments]
        os.sched_setaffinity(0, {core})  # of this thread, which the process inherits
        if subprocess.run(command, stdout=output, stderr=output, env=variables).returncode:
            raise WorkerError(f"A run failed. Its output is in {log}.")


def main(minutes: float = 10, seeds: tuple[int, ...] = (0,), out: Path = RESULTS) -> None:
    """Give each contender the same time on each task, then tabulate and plot.

    Args:
        minutes: the length of a run, with imports and compilation, and without evaluations.
        seeds: the seeds to train with.
        out: the folder for the runs, the table, the JSON and the plot.
    """
    folder = out / "wall-time-runs" / f"{minutes:g}-minutes"
    paths = {
        (contender, task, seed): folder / f"{contender}-{task}-{seed}.json"
        for seed, task, contender in product(seeds, SCORE_OF_ONE, CONTENDERS)
    }
    free_cores: SimpleQueue[int] = SimpleQueue()
    for core in os.sched_getaffinity(0):
        free_cores.put(core)

    def finish(job: tuple[str, str, int]) -> None:
        (contender, task, seed), core = job, free_cores.get()
        console.print(f"{contender} on {task}, seed {seed}")
        try:
            run_on(
                core, paths[job], contender=contender, task=task, seed=seed, seconds=60 * minutes
            )
        finally:
            free_cores.put(core)

    with ThreadPoolExecutor(free_cores.qsize()) as pool:
        list(pool.map(finish, [job for job, path in paths.items() if not path.exists()]))

    runs = {
        contender: {
            task: [json.loads(paths[contender, task, seed].read_text()) for seed in seeds]
            for task in SCORE_OF_ONE
        }
        for contender in CONTENDERS
    }
    report = Report("wall-time", out, packages=["mujoco", "sbx-rl", "jax"])
    add_results(report, runs, seeds)
    report.finish(runs=runs)
    plot(runs).savefig(out / "wall-time.png")


if __name__ == "__main__":
    tyro.cli(main)
