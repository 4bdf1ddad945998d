"""Paths as users give them, and as they are shown."""

import os
import shlex
from pathlib import Path


def user_path(path: str | os.PathLike) -> Path:
    """As in a shell, a ~name that is no user's stays as it is. `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def shown(path: Path) -> str:
    """Return a path from the working folder on, if it lies below that."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def as_argument(path: Path) -> str:
    """Return it as one word of a command, which cannot pass for a flag."""
    text = shown(path)
    return shlex.quote(f"./{text}" if text.startswith("-") else text)
