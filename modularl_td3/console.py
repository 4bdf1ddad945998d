"""Messages for the person at the terminal. They go to stderr, so that stdout stays parseable."""

import logging
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console

SECONDS_BETWEEN_LINES = 5.0

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
before_tasks: list[Callable[[], None]] = []  # may raise, so that no long task starts
_busy_threads: list[int] = []
_task_seconds: list[float] = []
_notices: set[str] = set()


@contextmanager
def working(task: str, parts: int = 1) -> Iterator[Callable[[], None]]:
    """Show a spinner during a long task, or plain lines when stderr is not a terminal.

    The block gets a function to call whenever one of the task's `parts` is done.
    """
    start = shown = time.perf_counter()
    status = console.status(task) if console.is_terminal else None
    done = 0

    def advance() -> None:
        nonlocal done, shown
        done += 1
        if status is not None:
            status.update(f"{task}: {done}/{parts}")
        elif done < parts and time.perf_counter() - shown >= SECONDS_BETWEEN_LINES:
            console.print(f"{task}: {done}/{parts}")
            shown = time.perf_counter()

    _busy_threads.append(threading.get_ident())
    try:
        for check in before_tasks:
            check()
        if status is None:
            console.print(f"{task} ...")
        with status or nullcontext():
            yield advance
    finally:
        _busy_threads.remove(threading.get_ident())
    _task_seconds.append(time.perf_counter() - start)
    console.print(f"{task}: done in {_task_seconds[-1]:.1f} s")


def is_working() -> bool:
    """Whether this thread is inside a `working` block."""
    return threading.get_ident() in _busy_threads


def seconds_between_tasks() -> float:
    """A clock that leaves out `working` blocks, which say nothing of the time still to come."""
    return time.perf_counter() - sum(_task_seconds)


def notify_once(notice: str) -> None:
    """Warn once in a process. Python's own memory of warnings ends when any filter changes."""
    if notice not in _notices:
        warnings.warn(notice, stacklevel=2)
        _notices.add(notice)


@contextmanager
def quietly() -> Iterator[None]:
    """Silence PyTorch's compilers and exporters, which report on their own internals."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
