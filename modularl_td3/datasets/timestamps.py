"""A log's times, written as text."""

import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd

from modularl_td3.errors import InputError

DATE = r"^(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2})\b"
READINGS = (r"\3-\2-\1", r"\3-\1-\2")  # with the day first, and with the month
SHORT_READINGS = (r"20\3-\2-\1", r"20\3-\1-\2", r"20\1-\2-\3")  # two digits may be a year too
HOUR = 3600
FIX = 'Give time_format, such as "%d/%m/%Y" for 31/01/2025, or write the year first: 2025-01-31'


def seconds(cells: pd.Series, time_format: str | None, place: Callable[[int], str]) -> np.ndarray:
    """Return each time in seconds, with NaN for a blank. `place` names a row by its position."""
    text = cells.astype("string").str.strip().replace("", None).reset_index(drop=True)
    if time_format is not None:
        readings = [_parsed(text, time_format)]
    elif text.str.contains(r"^\d{1,2}[./-]\d{1,2}[./-]\d").any():
        is_short = text.str.contains(r"^\d{1,2}[./-]\d{1,2}[./-]\d{2}\b").any()
        orders = SHORT_READINGS if is_short else READINGS
        readings = [_year_first(text.str.replace(DATE, one, regex=True)) for one in orders]
    else:
        readings = [_parsed(text, "mixed")]
    faults = [(one.isna() & text.notna()).to_numpy() for one in readings]
    whole = [one for one, fault in zip(readings, faults, strict=True) if not fault.any()]
    if not whole:
        row = max(int(fault.argmax()) for fault in faults)
        fix = f"Or correct time_format, {time_format!r}" if time_format else FIX
        raise InputError(
            f"{place(row)}: {cells.name!r} is {cells.iloc[row]!r}, which cannot be read as a "
            f"time. Correct the cell. {fix}."
        )
    first, *others = ((one - one.min()).dt.total_seconds().to_numpy() for one in whole)
    for other in others:
        if (differs := abs(first - other) > 0).any():
            row = int(differs.argmax())
            raise InputError(
                f"{place(row)}: {cells.name!r} is {cells.iloc[row]!r}, an ambiguous date, as no "
                f"row shows in which order its day, month and year stand. {FIX}."
            )
    if text.str.fullmatch(r"\d{1,2}:[\d:.,]+( ?[ap]m)?", case=False).all():  # past midnight
        return np.unwrap(first, discont=23 * HOUR, period=24 * HOUR)
    return first


def _year_first(text: pd.Series) -> pd.Series:
    """pandas would read month 13 as a day."""
    return _parsed(text.mask(text.str.match(r"\d{4}-(1[3-9]|[2-9]\d)-").fillna(False)), "mixed")


def _parsed(text: pd.Series, time_format: str) -> pd.Series:
    try:
        with warnings.catch_warnings(action="ignore"):
            return pd.to_datetime(text, format=time_format, utc=True, errors="coerce")
    except (ValueError, TypeError) as error:
        raise InputError(f"time_format is {time_format!r}: {error}. {FIX}.") from error
