"""A contender in a process of its own, which sleeps until it is asked for a round."""

import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from benchmarks.peers.workload import CHUNK, Job
from modularl_td3.bench.harness import peak_memory, seconds_per_call, synchronize


class WorkerError(RuntimeError):
    """A contender's process ended before it answered."""


def cache_variables(cache: Path) -> dict[str, str]:
    """Make a process keep all that it compiles in one folder."""
    cache = cache.resolve()
    cache.mkdir(parents=True, exist_ok=True)
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "JAX_COMPILATION_CACHE_DIR": str(cache / "jax"),
        "XDG_CACHE_HOME": str(cache),
        "TMPDIR": str(cache),  # Inductor keeps its precompiled headers there
    }


def thread_variables(threads: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}


class Worker:
    """Starts a job's process and waits until it has learned from its first chunk.

    Args:
        job: what to run.
        log: the file that gets the process's output.
        cache: the folder for all that it compiles. An empty one gives a cold start.
    """

    def __init__(self, job: Job, log: Path, cache: Path) -> None:
        self.job, self._log = job, log
        variables = cache_variables(cache) | thread_variables(job.threads)
        if not job.contender.finds_compiler:
            variables["CXX"] = str(cache / "absent-compiler")
        start = time.perf_counter()
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, job.to_json()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=os.environ | variables,
                text=True,
            )
        self._answer()
        self.startup_seconds = time.perf_counter() - start

    def ask(self, question: str, seconds: float = 0) -> Any:
        """Ask for the seconds per "update" or per step of the "run", or for the peak "memory"."""
        print(json.dumps([question, seconds]), file=self._process.stdin, flush=True)
        return self._answer()

    def close(self) -> None:
        if self._process.returncode is None:
            self._process.communicate()

    def _answer(self) -> Any:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return json.loads(line)
        self.close()
        raise WorkerError(f"{self.job.contender.label} failed. Its output is in {self._log}.")


class Rounds:
    """The callback that holds a training loop between chunks, and lets it go for timed rounds."""

    def __init__(self, questions: TextIO, answers: TextIO, device: str) -> None:
        self._questions, self._answers, self._device = questions, answers, device
        self._start = time.perf_counter()
        self._seconds = 0.0
        self._steps = 0

    def __call__(self, learn: Callable[[], object]) -> None:
        self._steps += CHUNK
        if time.perf_counter() - self._start < self._seconds:
            return
        synchronize(self._device)
        self._answer((time.perf_counter() - self._start) / self._steps)
        while line := self._questions.readline():
            question, seconds = json.loads(line)
            if question == "run":
                self._start, self._seconds, self._steps = time.perf_counter(), seconds, 0
                return
            if question == "update":
                self._answer(seconds_per_call(learn, seconds=seconds, device=self._device) / CHUNK)
            else:
                self._answer(peak_memory())
        sys.exit()

    def _answer(self, value: float) -> None:
        print(json.dumps(value), file=self._answers, flush=True)


def serve(job: Job) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints goes to the log
    module = importlib.import_module(f"benchmarks.peers.{job.contender.module}")
    module.train(job, Rounds(sys.stdin, answers, job.device))


if __name__ == "__main__":
    serve(Job.from_json(sys.argv[1]))
