"""Messages for the person at the terminal. They go to stderr, so that stdout stays parseable."""

import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
_task_seconds: list[float] = []


@contextmanager
def working(task: str) -> Iterator[None]:
    """Show a spinner during a long task, or a plain line when stderr is not a terminal."""
    start = time.perf_counter()
    if console.is_terminal:
        with console.status(task):
            yield
    else:
        console.print(f"{task} ...")
        yield
    _task_seconds.append(time.perf_counter() - start)
    console.print(f"{task}: done in {_task_seconds[-1]:.0f} s")


def seconds_between_tasks() -> float:
    """A clock that leaves out `working` blocks, which say nothing of the time still to come."""
    return time.perf_counter() - sum(_task_seconds)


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
