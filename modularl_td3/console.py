"""Messages for the person at the terminal. They go to stderr, so that stdout stays parseable."""

import time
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
