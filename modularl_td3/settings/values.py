"""What values a setting takes."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from types import NoneType
from typing import Any

from modularl_td3.defaults import Usual
from modularl_td3.errors import InputError
from modularl_td3.settings.import_names import literal, plain
from modularl_td3.suggestions import suggest

LARGEST_COUNT = 2**62
LONGEST_LIST = 1000


@dataclass(frozen=True)
class Rule:
    """`setting` describes these."""

    help: str
    least: float = 0
    most: float = math.inf
    below: float = math.inf
    positive: bool = False
    choices: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    splits: str | None = None
    writes: tuple[str, ...] = ()
    takes_objects: bool = False  # from Python, in place of the name that a file would hold


@dataclass(frozen=True)
class Setting:
    name: str
    default: Any
    rule: Rule
    section: str
    kind: Any  # bool, int, float, str, dict, Callable or tuple
    optional: bool
    item: Any = None  # a tuple's kind of item
    length: int | None = None

    @property
    def is_part(self) -> bool:
        """Whether it is a function or class that the recipe calls, such as `actor`."""
        return self.kind is Callable

    def convert(self, value: Any) -> Any:
        """Return the value in the setting's own type, or say what is wrong with it."""
        if isinstance(value, Usual):
            return value
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        is_plain = isinstance(value, str | Real | list | tuple | NoneType)
        if (value is None and self.optional) or (self.rule.takes_objects and not is_plain):
            return value
        converted = self._converted(value)
        if converted is None:
            nearest = suggest(str(value), self.rule.choices)
            shown = f"an object of class {type(value).__name__}" if callable(value) else repr(value)
            raise InputError(
                f"{self.name} is {shown}, but must be {self.allowed()}. {nearest}".strip()
            )
        return converted

    def allowed(self) -> str:
        rule = self.rule
        if self.kind is bool:
            return "true or false"
        if self.kind is str:
            return f"one of {', '.join(rule.choices)}" if rule.choices else "a name"
        if self.kind is dict:
            return "a table of names and values"
        if self.is_part:
            return "the function or class that builds it, or module:name"
        if self.kind is tuple:
            example = f", such as {list(self.default)}" if self.default else ""
            return f"a list of {self.length or 'one or more'}, each {self._item.allowed()}{example}"
        limits = ["above 0"] if rule.positive else [f"at least {rule.least:g}"]
        limits = [] if rule.least == -math.inf else limits
        limits += [f"at most {rule.most:,.10g}"] if rule.most < math.inf else []
        limits += [f"below {rule.below:,.10g}"] if rule.below < math.inf else []
        noun = "a whole number" if self.kind is int else "a finite number"
        return f"{noun} that is {' and '.join(limits)}" if limits else noun

    @property
    def _item(self) -> "Setting":
        return replace(self, kind=self.item)

    def _converted(self, value: Any) -> Any:
        rule = self.rule
        if self.kind is bool:
            return value if isinstance(value, bool) else None
        if self.kind is str:
            is_name = isinstance(value, str) and value
            return value if is_name and value in (rule.choices or [value]) else None
        if self.kind is dict:
            return self._table(value)
        if self.is_part:
            is_built = hasattr(value, "state_dict") and not isinstance(value, type)
            return value if isinstance(value, str) or (callable(value) and not is_built) else None
        if self.kind is tuple:
            return self._tuple(value)
        number = _number(value, self.kind)
        if number is None or (rule.positive and number <= 0):
            return None
        return number if rule.least <= number <= rule.most and number < rule.below else None

    def _tuple(self, value: Any) -> tuple | None:
        if self.item is str and isinstance(value, str | list | tuple):
            names = [value] if isinstance(value, str) else value
            value = [".".join(map(str, n)) if isinstance(n, tuple | list) else n for n in names]
        if not isinstance(value, Sequence) or isinstance(value, str):
            return None
        if len(value) > LONGEST_LIST:
            raise InputError(
                f"{self.name} has {len(value):,} entries, but may have at most {LONGEST_LIST:,}. "
                "Shorten it."
            )
        items = tuple(map(self._item._converted, value))
        return (
            items if None not in items and len(items) == (self.length or len(items) or 1) else None
        )

    def _table(self, value: Any) -> dict[str, Any] | None:
        if isinstance(value, str) and value.startswith("<"):
            raise InputError(
                f"{self.name} is {value}, with objects that no settings file holds. In Python, "
                f"pass it as {self.name}=, to train or to resume. The Run they return can evaluate."
            )
        value = literal(value) if isinstance(value, str) else value
        if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
            return {name: plain(item) for name, item in value.items()}
        return None


def _number(value: Any, kind: type) -> Any:
    """A count may come as 1e6."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    is_count = kind is int or isinstance(value, Integral)
    if not is_number or not abs(value) < (LARGEST_COUNT if is_count else math.inf):
        return None
    is_whole = float(value).is_integer()
    return kind(value) if is_whole or kind is float else None
