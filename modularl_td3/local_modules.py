"""Imports from the command's working folder: only what is named, and what that imports itself.

On `sys.path`, the folder would also supply each optional module that a library tries to import.
A variable holds the folder and the names, so that child processes have them too.
"""

import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

VARIABLE = "MODULARL_TD3_LOCAL_MODULES"


@contextmanager
def from_the_working_folder() -> Iterator[None]:
    before = {name: os.environ.get(name) for name in (VARIABLE, "PYTHONSAFEPATH")}
    # Or a child process would start with the folder on its path.
    os.environ.update({VARIABLE: str(Path.cwd()), "PYTHONSAFEPATH": "1"})
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})


def allow(module: str) -> None:
    """Call it before importing a module that the user or the settings name."""
    top = module.partition(":")[0].partition(".")[0]
    if (
        VARIABLE in os.environ
        and top.isidentifier()
        and top not in sys.modules
        and not find_spec(top)
    ):
        os.environ[VARIABLE] += f"\n{top}"


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        folder, *allowed = os.environ.get(VARIABLE, "").split("\n")
        if path is not None or not allowed:
            return None
        frame: Any = inspect.currentframe()
        while frame.f_globals.get("__name__", "").startswith(("importlib", __name__)):
            frame = frame.f_back
        if name not in allowed and frame.f_globals.get("__name__", "").split(".")[0] not in allowed:
            return None
        if (spec := PathFinder.find_spec(name, [folder])) and name not in allowed:
            os.environ[VARIABLE] += f"\n{name}"
        return spec


sys.meta_path.append(_Finder())  # last, so that it never takes the place of an installed module
