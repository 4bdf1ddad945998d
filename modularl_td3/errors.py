"""Errors that name their cause and its fix. The command line prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

OTHER_LIBRARIES = {
    "learning_rate": "lr",
    "total_timesteps": "steps",
    "learning_starts": "warmup_steps",
    "net_arch": "hidden_sizes",
    "policy_frequency": "policy_delay",
    "discount": "gamma",
}


class InputError(ValueError):
    """A setting, an environment or a file cannot be used as given."""


class RunError(RuntimeError):
    """A run cannot go on: it diverged, lost a worker or could not write its folder."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """Return a sentence that offers the valid name nearest to a misspelt one."""
    valid = list(valid)
    flag = "--" * name.startswith("--")
    alias = flag + OTHER_LIBRARIES.get(name.removeprefix(flag).replace("-", "_"), "")
    alias = alias.replace("_", "-") if flag else alias
    nearest = [alias] if alias in valid else difflib.get_close_matches(name, valid, 1, cutoff=0.5)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    nearest = difflib.get_close_matches(name, valid, 1, cutoff=0)
    return f"The nearest valid name is {nearest[0]!r}." if nearest else ""


def import_extra(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f"Install the {extra!r} extra: pip install '.[{extra}]' in the project's folder."
        ) from error
