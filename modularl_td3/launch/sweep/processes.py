"""Runs jobs on this machine. Each gets a new process, so that no run leaves a trace in another."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from multiprocessing import connection
from typing import Any

from modularl_td3.collectors.children import fate, signals_held_back
from modularl_td3.collectors.variables import with_variables
from modularl_td3.launch.sweep.job import Ended, Event, Job, work

CAN_FORK = "forkserver" in multiprocessing.get_all_start_methods()
# A server imports these once, and each run is forked from it.
PRELOADED = ["modularl_td3.launch.runs", "modularl_td3.storage.tables", __name__]
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
SECONDS_TO_SAVE = 60
SECONDS_TO_EXIT = 10

Environment = dict[str, str | None]  # None for a variable that has been unset


class Processes:
    """Its jobs stay in the caller's process group, so the terminal's signals reach them too."""

    attempts = 1  # what killed a run here, such as a lack of memory, would do so again

    def __init__(self) -> None:
        self._context: Any = multiprocessing.get_context("forkserver" if CAN_FORK else "spawn")
        self._running: dict[str, tuple[Any, connection.Connection]] = {}

    def start(self, job: Job) -> None:
        ours, theirs = self._context.Pipe()
        start_method = multiprocessing.get_start_method(allow_none=True)
        environment: Environment = dict.fromkeys(_variables_of_the_server()) | dict(os.environ)
        process = self._context.Process(
            target=_serve, args=(job, theirs, environment, start_method)
        )
        if CAN_FORK:
            _start_server()
        with theirs:
            process.start()
        # Starting has fixed the default, which TorchRL would follow for its workers.
        multiprocessing.set_start_method(start_method, force=True)
        self._running[job.name] = (process, ours)

    def events(self, seconds: float) -> Iterator[tuple[str, Event]]:
        ends = [end for process, pipe in self._running.values() for end in (pipe, process.sentinel)]
        connection.wait(ends, seconds)
        for name, (process, pipe) in list(self._running.items()):
            event, is_dead = None, process.exitcode is not None
            with suppress(EOFError, OSError):
                while not isinstance(event, Ended) and pipe.poll():
                    yield name, (event := pipe.recv())
            if isinstance(event, Ended) or is_dead:
                self._end(name, SECONDS_TO_EXIT)
                if not isinstance(event, Ended):
                    yield name, _lost(process.exitcode)

    def stop(self) -> None:
        """By a message, since a signal would be the second for a job that had the terminal's."""
        for _, pipe in self._running.values():
            with suppress(OSError):
                pipe.send("stop")

    def close(self) -> None:
        for name in list(self._running):
            self._end(name, 0)

    def _end(self, name: str, seconds: float) -> None:
        process, pipe = self._running[name]
        process.join(seconds)
        process.kill()
        process.join()
        pipe.close()
        del self._running[name]


class _Pipe:
    def __init__(self, pipe: connection.Connection) -> None:
        self._pipe, self._sending = pipe, threading.Lock()  # any thread may warn

    def send(self, event: Event) -> None:
        with self._sending, suppress(OSError):
            self._pipe.send(event)

    def should_stop(self) -> bool:
        """The sweep has said so, or has been killed."""
        with suppress(OSError):
            return self._pipe.poll()
        return True


def _serve(
    job: Job, pipe: connection.Connection, environment: Environment, start_method: str | None
) -> None:
    gc.freeze()  # or the collector would copy the server's pages as it walks through them
    for name, value in environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    multiprocessing.set_start_method(start_method or "spawn", force=True)
    threading.Thread(target=_never_outlive_the_sweep, daemon=True).start()
    line, ended = _Pipe(pipe), Ended("stopped", "A signal stopped it.")
    with suppress(KeyboardInterrupt):
        if CAN_FORK:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        ended = work(job, line)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    line.send(ended)


def _never_outlive_the_sweep() -> None:
    """A run saves and ends once its sweep is gone, unless its environment hangs."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    time.sleep(SECONDS_TO_SAVE)
    os._exit(1)


@cache
def _variables_of_the_server() -> tuple[str, ...]:
    """It is started once, so it has the environment of a process's first sweep."""
    return (*os.environ, "PYTHONPATH")


def _start_server() -> None:
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(PRELOADED)
    # It has to outlive the jobs, which save on these signals.
    with with_variables(PYTHONPATH=os.pathsep.join(sys.path)), signals_held_back(*STOP_SIGNALS):
        forkserver.ensure_running()


def _lost(exit_code: int) -> Ended:
    guard = (
        " Each process imports your script, so that must be a file that starts the sweep under "
        '`if __name__ == "__main__":`.'
    )
    return Ended("lost", f"Its process {fate(exit_code)}.{guard if exit_code == 1 else ''}")
