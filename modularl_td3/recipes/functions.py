"""Functions in a settings file, where they stand as "module:name()"."""

import pkgutil
import re
from collections.abc import Callable
from typing import Any

from modularl_td3.errors import InputError


def name_of(function: Callable[..., Any]) -> str:
    """A function that cannot be imported, such as a lambda, gets a name in angle brackets."""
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
    if value.startswith("<"):
        raise InputError(f"{setting} is {value}, a function that cannot be imported. {mend}")
    try:
        return pkgutil.resolve_name(value.removesuffix("()"))
    except (ValueError, ImportError, AttributeError) as error:
        raise InputError(
            f"{setting} is {value}, which cannot be imported ({error}). "
            f"Put its folder on PYTHONPATH. {mend}"
        ) from error
