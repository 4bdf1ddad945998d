"""Timing cases in turns. Each waits in its own process while another runs, and may fail alone."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self

from modularl_td3.bench import workloads
from modularl_td3.bench.cases import Case, Result, Results
from modularl_td3.bench.harness import interleave
from modularl_td3.children import Child
from modularl_td3.errors import RunError

# Imported once for all cases: our code, and what PyTorch imports at its first trace.
PRELOADED = [workloads.__name__, "torch.fx.experimental.proxy_tensor", "torch.onnx"]
SECONDS_TO_END = 5


class Timing(NamedTuple):
    rounds: int
    seconds: float  # of a round
    patience: float  # seconds until a call counts as hung; the first builds and compiles


QUICK, FULL = Timing(3, 0.1, 300), Timing(5, 0.15, 1800)


class Process:
    """Runs functions in a new process, which ends with the block, and its children with it."""

    def __init__(self, patience: float) -> None:
        self._child, self._patience = Child(_serve, preloaded=PRELOADED), patience

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            self._child.pipe.send((function, arguments))
            if not self._child.pipe.poll(self._patience):
                raise RunError(f"The environment gave no answer in {self._patience} s.")
            result, error = self._child.pipe.recv()
        except (EOFError, OSError):
            raise RunError("The environment's process died. Is memory short?") from None
        if error is not None:
            raise error
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.pipe.close()
        self._child.end(SECONDS_TO_END)


def _serve(pipe: Connection) -> None:
    with suppress(EOFError, OSError):
        while True:
            function, arguments = pipe.recv()
            try:
                pipe.send((function(*arguments), None))
            except Exception as error:
                pipe.send((None, error))


def race(cases: list[Case], recipe: str, timing: Timing) -> Results:
    failures: Results = {}
    with ExitStack() as stack:
        processes = {case: stack.enter_context(Process(timing.patience)) for case in cases}

        def ask(function: Callable[..., Any], case: Case, *arguments: float) -> Any:
            try:
                if case not in failures:
                    return processes[case].call(function, case, recipe, *arguments)
            except Exception as error:  # anyone's env, under other libraries' code
                processes[case].__exit__()
                cause = " ".join(str(error).split())
                failures[case] = f"it failed with {type(error).__name__}: {cause}"

        tasks = {c: partial(ask, workloads.steps_per_second, c, timing.seconds) for c in cases}
        rates = interleave(tasks, rounds=timing.rounds)
        results: Results = {c: Result(rates[c], ask(workloads.finish, c)) for c in cases}
    return results | failures
