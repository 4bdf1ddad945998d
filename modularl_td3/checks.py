"""Range checks for the numbers that parts are built from."""

import math
from numbers import Integral, Real
from typing import Any

from modularl_td3.errors import InputError


def count(name: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}, but must be a whole number of at least {least}.")
    return int(value)


def fraction(name: str, value: Any) -> float:
    """Unlike `amount`, it takes a tensor too."""
    if not 0 <= value <= 1:
        raise InputError(f"{name} is {value!r}, but must be between 0 and 1.")
    return float(value)


def amount(name: str, value: object, *, most: float = math.inf) -> float:
    if not (isinstance(value, Real) and math.isfinite(value) and 0 <= float(value) <= most):
        allowed = "of at least 0" if most == math.inf else f"from 0 to {most:g}"
        raise InputError(f"{name} is {value!r}, but must be a finite number {allowed}.")
    return float(value)
