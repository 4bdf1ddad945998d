"""`env_kwargs`: binding them to whatever names an environment, and naming the unknown ones."""

import copy
import inspect
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from gymnasium.envs.registration import EnvSpec

from modularl_td3.errors import InputError
from modularl_td3.suggestions import suggest


@dataclass(frozen=True)
class RegisteredTask:
    """A Gymnasium id with arguments for `gym.make`. A worker needs no registration to build it."""

    spec: EnvSpec
    arguments: Mapping[str, Any]


EnvSource = str | Callable[..., Any] | RegisteredTask
EnvKwargs = Mapping[str, Any] | None


@contextmanager
def naming_unknown(arguments: Mapping[str, Any], build: Any, name: str) -> Iterator[None]:
    """Explain the refusal of one of `arguments`. No signature can foretell it behind **kwargs."""
    try:
        yield
    except TypeError as error:
        refused = re.search(r"unexpected keyword argument '(.*?)'", str(error))
        if not refused or refused[1] not in arguments:
            raise
        known = _keywords(build)
        takes = f"It takes {', '.join(known)}." if known else "Leave it out."
        raise InputError(
            f"env_kwargs has {refused[1]!r}, which {name} does not take. {takes} "
            f"{suggest(refused[1], known)}".strip()
        ) from error


def own_copy(value: Any) -> Any:
    """Copy an env's arguments, which it may change. Functions and connections stay shared."""
    if type(value) is dict:
        return {name: own_copy(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(own_copy, value))
    if not (callable(value) or hasattr(type(value), "close")):
        with suppress(TypeError, RuntimeError, pickle.PicklingError):  # it holds a lock or a socket
            return copy.deepcopy(value)
    return value


def unwrap(function: Callable[..., Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return what a partial calls, and its keywords."""
    return (function.func, function.keywords) if isinstance(function, partial) else (function, {})


def required(function: Callable[..., Any]) -> set[str]:
    """Return the keywords that a call cannot do without."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # one that is written in C, or a partial with an unknown argument
        return set()
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {p.name for p in parameters if p.kind in kinds and p.default is p.empty}


def _keywords(build: Callable[..., Any]) -> list[str]:
    # The signature of a TorchRL env's class is that of its metaclass.
    function = build.__init__ if isinstance(build, type) else build  # type: ignore[misc]
    parameters = inspect.signature(function).parameters.values()
    named = (p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return [name for name in named if name not in ("self", "num_envs", "device")]
