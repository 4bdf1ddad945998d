"""Running a function in a new process, which leaves no trace in this one and never outlives it."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing import connection, resource_tracker
from typing import Any

import psutil

CAN_FORK = "forkserver" in multiprocessing.get_all_start_methods()
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
SIGKILL = 9  # Windows has no such name
SECONDS_TO_SAVE = 60


class Child:
    """Runs `target(pipe, *arguments)`, with this process's variables and in its process group.

    Children are forked from a server, which imports `preloaded` once.
    """

    def __init__(
        self, target: Callable[..., None], *arguments: Any, preloaded: Sequence[str]
    ) -> None:
        context: Any = multiprocessing.get_context("forkserver" if CAN_FORK else "spawn")
        self.pipe, theirs = context.Pipe()
        method = multiprocessing.get_start_method(allow_none=True)
        variables = dict.fromkeys(_variables_of_the_server()) | dict(os.environ)
        self.process = context.Process(
            target=_begin, args=(variables, method, target, theirs, *arguments)
        )
        if CAN_FORK:
            _start_server(preloaded)
        with theirs:
            self.process.start()
        # Starting has fixed the default, which TorchRL would follow for its workers.
        multiprocessing.set_start_method(method, force=True)

    def end(self, seconds: float) -> None:
        """Wait so long for it, and then kill it and what it has started."""
        family: list[Any] = [self.process]
        with suppress(psutil.NoSuchProcess):
            if self.process.is_alive():
                family += psutil.Process(self.process.pid).children(recursive=True)
        self.process.join(seconds)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.join()
        self.pipe.close()


@contextmanager
def with_variables(**variables: str) -> Iterator[None]:
    """Afterwards the environment is as it was, whatever else the block has set."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def signals_held_back(*signals: int) -> Iterator[None]:
    """Children inherit the mask, which shields them while they import. Windows has no masks."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # its start would lift the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def fate(exit_code: int) -> str:
    if exit_code == -SIGKILL:
        return "was killed, perhaps because the machine ran out of memory"
    if exit_code < 0:
        return f"died of signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with code {exit_code}"


def _begin(
    variables: dict[str, str | None],  # None for one that has been unset
    method: str | None,
    target: Callable[..., None],
    pipe: connection.Connection,
    *arguments: Any,
) -> None:
    gc.freeze()  # or the collector would copy the server's pages as it walks through them
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    multiprocessing.set_start_method(method or "spawn", force=True)
    threading.Thread(target=_never_outlive_the_parent, daemon=True).start()
    with suppress(KeyboardInterrupt):
        if CAN_FORK:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        target(pipe, *arguments)


def _never_outlive_the_parent() -> None:
    """A child notices the closed pipe and ends by itself, unless its environment hangs."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    time.sleep(SECONDS_TO_SAVE)
    os._exit(1)


@cache
def _variables_of_the_server() -> tuple[str, ...]:
    """It is started once, so it has those of the first child."""
    return (*os.environ, "PYTHONPATH")


def _start_server(preloaded: Sequence[str]) -> None:
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(list(preloaded))
    # It has to outlive the children, which may save on these signals.
    with with_variables(PYTHONPATH=os.pathsep.join(sys.path)), signals_held_back(*STOP_SIGNALS):
        forkserver.ensure_running()
