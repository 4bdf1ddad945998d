"""Errors that name their cause and its fix. The command line prints them without a traceback."""

import importlib
from types import ModuleType

ENV_FIX = "Fix the environment"
LEARNING_FIX = "Learning has diverged: lower lr, or scale the rewards down"
SAVED = "The run is saved at step"  # starts a note on an env's exception


class InputError(ValueError):
    """A setting, an environment or a file cannot be used as given."""


class RunError(RuntimeError):
    """A run cannot go on: it diverged, lost a worker or could not write its folder."""


class NotFinite(RunError):
    """An env's value or an action was NaN or infinite. Such an action was not taken."""

    steps = 0  # of each env, from the start of the batch up to the cause


def import_extra(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f"Install the {extra!r} extra: pip install '.[{extra}]' in the project's folder."
        ) from error
