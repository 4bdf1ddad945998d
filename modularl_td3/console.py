"""Messages for the person at the terminal. They go to stderr, so that stdout stays parseable."""

import logging
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from rich.console import Console
from rich.text import Text

SECONDS_BETWEEN_LINES = 5.0


class PlainConsole(Console):
    """Prints text as it was typed, and outlives its reader, as in `... | head -1`."""

    def __init__(self, *, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, highlight=False, markup=False, emoji=False, soft_wrap=True)

    def on_broken_pipe(self) -> None:
        """Rich would exit. What anybody writes to that pipe goes nowhere from now on."""
        pipe = os.fstat(self.file.fileno())
        with Path(os.devnull).open("wb") as nowhere:
            for stream in sys.stdout, sys.stderr:
                with suppress(OSError):  # a stream that is no file
                    if os.path.samestat(os.fstat(stream.fileno()), pipe):
                        os.dup2(nowhere.fileno(), stream.fileno())


console = PlainConsole(stderr=True)
before_tasks: list[Callable[[], None]] = []  # may raise, so that no long task starts
_busy_threads: list[int] = []
_task_seconds: list[float] = []
_notices: set[str] = set()
_muting_threads: list[int] = []


@contextmanager
def muted(quiet: bool = True) -> Iterator[None]:
    """Print no messages and no progress. Warnings still show."""
    if not quiet:
        yield
        return
    _muting_threads.append(threading.get_ident())
    console.quiet = True
    try:
        yield
    finally:
        _muting_threads.remove(threading.get_ident())
        console.quiet = bool(_muting_threads)


def alert(line: str) -> None:
    """Print a warning or an error, muted or not."""
    (PlainConsole(stderr=True) if console.quiet else console).print(line)


def printable(text: object) -> str:
    """Spell out the characters that a terminal would obey and not show, such as an escape."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda c: ascii(c[0])[1:-1], str(text))


@contextmanager
def working(task: str, parts: int = 1) -> Iterator[Callable[[], None]]:
    """Show a spinner during a long task, or plain lines when stderr is not a terminal.

    The block gets a function to call whenever one of the task's `parts` is done.
    """
    start = shown = time.perf_counter()
    status = console.status(Text(task)) if console.is_terminal and not console.quiet else None
    done = 0

    def advance() -> None:
        nonlocal done, shown
        done += 1
        if status is not None:
            status.update(Text(f"{task}: {done}/{parts}"))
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
