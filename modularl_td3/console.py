"""Messages for the person at the terminal. They go to stderr, so that stdout stays parseable."""

import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)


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
    console.print(f"{task}: done in {time.perf_counter() - start:.0f} s")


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
