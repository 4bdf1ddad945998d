"""What a setting may be, and when it applies."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, get_args

from modularl_td3.errors import InputError, suggest

Sizes = tuple[int, ...]
LARGEST_COUNT = 2**62


@dataclass(frozen=True)
class Rule:
    help: str
    least: float = 0
    most: float = math.inf
    positive: bool = False
    choices: tuple[str, ...] = ()
    # Another setting, then the values with which this one applies: by default any but 0.
    needs: tuple[str, ...] = ()
    takes_objects: bool = False  # from Python, in place of the name that a file would hold


def setting(default: Any, help: str, **limits: Any) -> Any:
    return field(default=default, metadata={"rule": Rule(help, **limits)})


@dataclass(frozen=True)
class Setting:
    """One field of a recipe's dataclass."""

    name: str
    default: Any
    kind: Any  # bool, int, float, str or Sizes
    optional: bool
    rule: Rule
    section: str

    def convert(self, value: Any) -> Any:
        """Return the value in the setting's own type, or say what is wrong with it."""
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        is_plain = isinstance(value, str | Real | list | tuple | NoneType)
        if (value is None and self.optional) or (self.rule.takes_objects and not is_plain):
            return value
        converted = self._converted(value)
        if converted is None:
            nearest = suggest(str(value), self.rule.choices)
            raise InputError(
                f"{self.name} is {value!r}, but must be {self.allowed()}. {nearest}".strip()
            )
        return converted

    def allowed(self) -> str:
        rule = self.rule
        if self.kind is bool:
            return "true or false"
        if self.kind is str:
            return f"one of {', '.join(rule.choices)}" if rule.choices else "a name"
        if self.kind == Sizes:
            return "a list of whole numbers above 0, such as [256, 256]"
        limits = ["above 0"] if rule.positive else [f"at least {rule.least:g}"]
        limits = [] if rule.least == -math.inf else limits
        limits += [f"at most {rule.most:,.10g}"] if rule.most < math.inf else []
        noun = "a whole number" if self.kind is int else "a finite number"
        return f"{noun} that is {' and '.join(limits)}" if limits else noun

    def _converted(self, value: Any) -> Any:
        rule = self.rule
        if self.kind is bool:
            return value if isinstance(value, bool) else None
        if self.kind is str:
            is_name = isinstance(value, str) and value
            return value if is_name and value in (rule.choices or [value]) else None
        if self.kind == Sizes:
            if not isinstance(value, Sequence) or isinstance(value, str):
                return None
            sizes = tuple(_number(size, int) or 0 for size in value)
            return sizes if min(sizes, default=0) > 0 else None
        number = _number(value, self.kind)
        if number is None or (rule.positive and number <= 0):
            return None
        return number if rule.least <= number <= rule.most else None


def settings_of(recipe: type) -> dict[str, Setting]:
    """Describe a dataclass's fields. One that only changes a default keeps its parent's rule."""
    described: dict[str, Setting] = {}
    for own in fields(recipe):
        home = next(base for base in reversed(recipe.__mro__) if own.name in _fields(base))
        kinds = get_args(own.type) if isinstance(own.type, UnionType) else (own.type,)
        rule = _fields(home)[own.name].metadata["rule"]
        section = (home.__doc__ or "").partition("\n")[0]
        described[own.name] = Setting(
            own.name, own.default, kinds[0], NoneType in kinds, rule, section
        )
    return described


def _fields(base: type) -> dict[str, Any]:
    return getattr(base, "__dataclass_fields__", {})


def _number(value: Any, kind: type) -> Any:
    """A count may come as 1e6."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    is_count = kind is int or isinstance(value, Integral)
    if not is_number or not abs(value) < (LARGEST_COUNT if is_count else math.inf):
        return None
    is_whole = float(value).is_integer()
    return kind(value) if is_whole or kind is float else None
