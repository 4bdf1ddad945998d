"""Replaces another library's attribute for a while."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)  # raises if the name is gone
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
