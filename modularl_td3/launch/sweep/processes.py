"""Runs jobs on this machine. Each gets a new process, so that no run leaves a trace in another."""

import signal
import threading
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import connection

from modularl_td3.children import Child, fate
from modularl_td3.launch.sweep.job import Ended, Event, Job, work

PRELOADED = ["modularl_td3.launch.runs", "modularl_td3.storage.tables", __name__]
SECONDS_TO_EXIT = 10


class Processes:
    """Its jobs stay in the caller's process group, so the terminal's signals reach them too."""

    attempts = 1  # what killed a run here, such as a lack of memory, would do so again

    def __init__(self) -> None:
        self._running: dict[str, Child] = {}

    def start(self, job: Job) -> None:
        self._running[job.name] = Child(_serve, job, preloaded=PRELOADED)

    def events(self, seconds: float) -> Iterator[tuple[str, Event]]:
        children = dict(self._running)
        connection.wait(
            [e for c in children.values() for e in (c.pipe, c.process.sentinel)], seconds
        )
        for name, child in children.items():
            event, is_dead = None, child.process.exitcode is not None
            with suppress(EOFError, OSError):
                while not isinstance(event, Ended) and child.pipe.poll():
                    yield name, (event := child.pipe.recv())
            if isinstance(event, Ended) or is_dead:
                self._running.pop(name).end(SECONDS_TO_EXIT)
                if not isinstance(event, Ended):
                    yield name, _lost(child.process.exitcode)

    def stop(self) -> None:
        """By a message, since a signal would be the second for a job that had the terminal's."""
        for child in self._running.values():
            with suppress(OSError):
                child.pipe.send("stop")

    def close(self) -> None:
        while self._running:
            self._running.popitem()[1].end(0)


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


def _serve(pipe: connection.Connection, job: Job) -> None:
    ended = work(job, line := _Pipe(pipe))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    line.send(ended)


def _lost(exit_code: int) -> Ended:
    if not exit_code:  # before its job had begun
        return Ended("stopped", "A signal stopped it.")
    guard = (
        " Each process imports your script, so that must be a file that starts the sweep under "
        '`if __name__ == "__main__":`.'
    )
    return Ended("lost", f"Its process {fate(exit_code)}.{guard if exit_code == 1 else ''}")
