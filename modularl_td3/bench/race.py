"""Timing cases in turns. Each waits in its own process while another runs, and may fail alone."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, Self

import psutil

from modularl_td3.bench import workloads
from modularl_td3.bench.cases import Case, Result, Results
from modularl_td3.bench.harness import interleave
from modularl_td3.errors import RunError

# Imported once for all cases: our code, and what PyTorch imports at its first trace.
PRELOADED = [workloads.__name__, "torch.fx.experimental.proxy_tensor", "torch.onnx"]
SECONDS_TO_END = 5


class Pace(NamedTuple):
    rounds: int
    seconds: float  # of a round
    patience: float  # seconds until a call counts as hung; the first builds and compiles


QUICK, FULL = Pace(3, 0.1, 300), Pace(5, 0.15, 1800)


class Process:
    """Runs functions in a new process, which ends with the block, and its children with it."""

    def __init__(self, patience: float) -> None:
        context: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
        context.set_forkserver_preload(PRELOADED)
        self._executor, self._patience = ProcessPoolExecutor(1, context), patience
        self._process = psutil.Process(self.call(os.getpid))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._executor.submit(function, *arguments).result(self._patience)
        except TimeoutError:
            raise RunError(f"The environment gave no answer in {self._patience} s.") from None
        except BrokenProcessPool:
            raise RunError("The environment's process died. Is memory short?") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(psutil.NoSuchProcess):
            family = [*self._process.children(recursive=True), self._process]
            self._executor.shutdown(wait=False)
            psutil.wait_procs([self._process], SECONDS_TO_END)
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def race(cases: list[Case], recipe: str, pace: Pace) -> Results:
    failures: Results = {}
    with ExitStack() as stack:
        processes = {case: stack.enter_context(Process(pace.patience)) for case in cases}

        def ask(function: Callable[..., Any], case: Case, *arguments: float) -> Any:
            try:
                if case not in failures:
                    return processes[case].call(function, case, recipe, *arguments)
            except Exception as error:  # anyone's env, under other libraries' code
                processes[case].__exit__()
                cause = " ".join(str(error).split())
                failures[case] = f"it failed with {type(error).__name__}: {cause}"

        tasks = {c: partial(ask, workloads.steps_per_second, c, pace.seconds) for c in cases}
        rates = interleave(tasks, rounds=pace.rounds)
        results: Results = {c: Result(rates[c], ask(workloads.finish, c)) for c in cases}
    return results | failures
