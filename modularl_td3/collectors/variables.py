"""Environment variables for the processes that a block starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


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
