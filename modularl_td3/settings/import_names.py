"""Functions in a settings file, where they stand as "module:name()"."""

import pkgutil
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from modularl_td3.errors import InputError


def name_of(function: Callable[..., Any]) -> str:
    """A function that cannot be imported, such as a lambda, gets a name in angle brackets."""
    if isinstance(function, partial):
        plain = str | int | float | None  # other objects would show their addresses
        given = [repr(value) for value in function.args if isinstance(value, plain)]
        given += [f"{k}={v!r}" for k, v in function.keywords.items() if isinstance(v, plain)]
        return f"<{name_of(function.func).strip('<>()')}({', '.join(given)})>"
    named = function if hasattr(function, "__qualname__") else type(function)
    name = f"{named.__module__}:{named.__qualname__}"
    try:
        if pkgutil.resolve_name(name) is function:
            return f"{name}()"
    except (ValueError, ImportError, AttributeError):
        pass
    return f"<{name}>"


def named_function(setting: str, value: Any) -> Any:
    """Return the function that `value` names, or any other value as it is."""
    if not isinstance(value, str) or not re.fullmatch(r"<.*>|.*\(\)", value):
        return value
    mend = f"In Python, pass the function itself as {setting}=, to train or to resume."
    mend += " The Run that they return can evaluate."
    if value.startswith("<"):
        raise InputError(f"{setting} is {value}, a function that cannot be imported. {mend}")
    try:
        return pkgutil.resolve_name(value.removesuffix("()"))
    except (ValueError, ImportError, AttributeError) as error:
        raise InputError(
            f"{setting} is {value}, which cannot be imported ({error}). "
            f"A module must be on PYTHONPATH, and is named without .py. {mend}"
        ) from error
