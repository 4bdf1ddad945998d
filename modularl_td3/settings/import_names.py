"""Functions and classes in a settings file, where they stand as "module:name(arguments)".

The arguments are Python literals. What cannot be written so gets a name in angle brackets.
"""

import ast
import pkgutil
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from numbers import Integral
from typing import Any

from modularl_td3 import local_modules
from modularl_td3.errors import InputError

PACKAGE = __name__.partition(".")[0]


def name_of(function: Callable[..., Any]) -> str:
    """Return the name that `import_named` finds a function, a class or a partial of one by."""
    if isinstance(function, partial):
        given = [("", value) for value in function.args]
        given += [(f"{name}=", value) for name, value in function.keywords.items()]
        # Other objects would show their addresses.
        shown = [f"{name}{plain(value)!r}" for name, value in given if is_literal(plain(value))]
        called = name_of(function.func)
        name = f"{called[1:-1] if called[0] == '<' else called[:-2]}({', '.join(shown)})"
        return name if called.endswith("()") and len(shown) == len(given) else f"<{name}>"
    named = function if hasattr(function, "__qualname__") else type(function)
    home = str(getattr(named, "__module__", None))
    # A public name outlasts the module that defines it.
    for module in (PACKAGE, home) if home.startswith(f"{PACKAGE}.") else (home,):
        with suppress(ValueError, ImportError, AttributeError):
            if pkgutil.resolve_name(f"{module}:{named.__qualname__}") is function:
                return f"{module}:{named.__qualname__}()"
    return f"<{home}:{named.__qualname__}>"


def short_name(function: Any) -> str:
    """Like `name_of`, without empty parentheses. A name stays the name that it is."""
    return (function if isinstance(function, str) else name_of(function)).removesuffix("()")


def named_function(setting: str, value: Any) -> Any:
    """For a setting that also takes other names, so that only parentheses mark a function."""
    is_function = isinstance(value, str) and re.fullmatch(r"<.*>|.*\(.*\)", value, re.DOTALL)
    return import_named(setting, value) if is_function else value


def import_named(setting: str, name: str) -> Any:
    """Return the function or class that a setting names, with any arguments bound to it."""
    fix = f"In Python, pass the function itself as {setting}=, to train or to resume."
    fix += " The Run that they return can evaluate."
    if name.startswith("<"):
        raise InputError(f"{setting} is {name}, a function that cannot be imported. {fix}")
    path, parenthesis, rest = name.partition("(")
    arguments, keywords = _arguments(setting, name, f"({rest}" if parenthesis else "()")
    local_modules.allow(path)
    try:
        function = pkgutil.resolve_name(path)
    except (ValueError, ImportError, AttributeError) as error:
        where = (
            "Only the script that defines it has it: use that script."
            if path.startswith("__main__:")
            else "Write module:name, where the module is on PYTHONPATH and is named with dots and "
            "without .py."
        )
        raise InputError(
            f"{setting} is {name}, which cannot be imported ({error}). {where} {fix}"
        ) from error
    if not callable(function):
        raise InputError(
            f"{setting} is {name}, which is a {type(function).__name__}. "
            "Name a function or a class, as module:name."
        )
    return partial(function, *arguments, **keywords) if arguments or keywords else function


def literal(text: str) -> Any:
    """Return the value that a Python literal spells, or else the text."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def is_literal(value: object) -> bool:
    read = literal(repr(value))
    return type(read) is type(value) and read == value


def plain(value: Any) -> Any:
    """NumPy's integers and doubles, as a sweep gives them, are numbers like any other."""
    return value.item() if isinstance(value, Integral | float) and hasattr(value, "item") else value


def _arguments(setting: str, name: str, text: str) -> tuple[list[Any], dict[str, Any]]:
    with suppress(ValueError, SyntaxError, TypeError):
        call: Any = ast.parse(f"f{text}", mode="eval").body
        is_call = isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
        if is_call and all(given.arg for given in call.keywords):
            keywords = {given.arg: ast.literal_eval(given.value) for given in call.keywords}
            return list(map(ast.literal_eval, call.args)), keywords
    raise InputError(
        f"{setting} is {name}, but its arguments must be Python literals, "
        "as in module:name(weight=0.1, kind='l1', exact=True)."
    )
