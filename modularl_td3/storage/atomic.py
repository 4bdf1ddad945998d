"""Replacing a file whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from modularl_td3.errors import RunError

PARTIAL_FILES = ".*.td3-partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or an unwritable folder into an error that names `path`."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"{path} cannot be written ({error.strerror or error}). "
            "Check that its folder exists, is writable and has free space, then try again."
        ) from error


@contextmanager
def atomic_write(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is whole and on the disk, or not at all."""
    path = Path(path)
    partial = path.parent / PARTIAL_FILES.replace("*", uuid.uuid4().hex)
    with writing(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        sync(path.parent)


def sync(path: Path) -> None:
    """Make a file's bytes, or a directory's names, survive a power cut."""
    if os.name == "nt":  # Windows can neither open a directory nor sync a read-only handle
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
