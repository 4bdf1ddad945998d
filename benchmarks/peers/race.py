"""Starts the contenders at one size, and times them in turns."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.peers.worker import Worker, WorkerError
from benchmarks.peers.workload import CONTENDERS, Job
from modularl_td3.bench.harness import cores, interleave
from modularl_td3.console import console

PROBE_ROUNDS = 3


@dataclass
class Result:
    threads: int
    # "update" and "run": seconds per update and per environment step, one value a round.
    seconds: dict[str, list[float]] = field(default_factory=dict)
    # "cold" and "warm": by the state of the compiler's cache when the process started.
    startup_seconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Race:
    size: str
    device: str
    timings: Sequence[str]  # "update", "run" or both
    rounds: int
    round_seconds: float
    caches: Path  # kept from run to run
    empty_caches: Path | None  # given if starts are timed
    logs: Path

    def run(self, names: Sequence[str]) -> dict[str, Result]:
        """Measure the named contenders. One that fails to start is left out, with a message."""
        workers: dict[str, Worker] = {}
        results: dict[str, Result] = {}
        with ExitStack() as cleanup:
            for name in (name for name in CONTENDERS if name in names):
                try:
                    workers[name], results[name] = self._enter(name, results, cleanup)
                except WorkerError as error:
                    console.print(error)

            console.print(f"{self.size}: timing {self.rounds} rounds")
            tasks = {
                (name, timing): partial(worker.ask, timing, self.round_seconds)
                for timing in self.timings
                for name, worker in workers.items()
                if timing == "run" or CONTENDERS[name].times_updates
            }
            for (name, timing), seconds in interleave(tasks, rounds=self.rounds).items():
                results[name].seconds[timing] = seconds
            for name, worker in workers.items():
                if results[name].startup_seconds:
                    results[name].peak_bytes["warm"] = worker.ask("memory")
        return results

    def _enter(
        self, name: str, earlier: dict[str, Result], cleanup: ExitStack
    ) -> tuple[Worker, Result]:
        contender = CONTENDERS[name]
        if contender.one_thread:
            counts = [1]
        elif contender.threads_from in earlier:
            counts = [earlier[contender.threads_from].threads]
        else:
            counts = sorted({1, min(4, cores()), cores()}) if self.device == "cpu" else [1]
        jobs = [Job(name, self.size, self.device, threads) for threads in counts]
        worker = self._fastest([self._start(job, cleanup) for job in jobs])

        result = Result(worker.job.threads)
        if self.empty_caches and contender.times_start:
            if contender.compiles:
                result.startup_seconds["cold"] = worker.startup_seconds
                result.peak_bytes["cold"] = worker.ask("memory")
                worker.close()
                worker = self._start(worker.job, cleanup)
            result.startup_seconds["warm"] = worker.startup_seconds
        return worker, result

    def _start(self, job: Job, cleanup: ExitStack) -> Worker:
        console.print(f"{self.size}: starting {job.contender.label}, threads: {job.threads}")
        name = f"{job.contender_name}-{job.size_name}-{job.threads}"
        caches = self.empty_caches if job.contender.times_start else None
        worker = Worker(job, self.logs / f"{name}.log", (caches or self.caches) / name)
        return cleanup.enter_context(closing(worker))

    def _fastest(self, workers: list[Worker]) -> Worker:
        """Keep the worker whose thread count does best in a short probe, and close the rest."""
        best = workers[0]
        if len(workers) > 1:
            timing = "run" if "run" in self.timings else "update"
            tasks = {one: partial(one.ask, timing, self.round_seconds / 2) for one in workers}
            seconds = interleave(tasks, rounds=min(PROBE_ROUNDS, self.rounds))
            best = min(workers, key=lambda worker: median(seconds[worker]))
        for worker in workers:
            if worker is not best:
                worker.close()
        return best
