"""A log's times, written as text."""

import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd

from modularl_td3.errors import InputError

DAY_AND_MONTH = r"^(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2})\b"
READINGS = (r"\3-\2-\1", r"\3-\1-\2")  # with the day first, and with the month
FIX = 'Give time_format, such as "%d/%m/%Y %H:%M:%S", or write the year first: 2025-03-04'


def seconds(cells: pd.Series, time_format: str | None, place: Callable[[int], str]) -> np.ndarray:
    """Return each time in seconds, with NaN for a blank. `place` names a row by its position."""
    text = cells.astype("string").str.strip().replace("", None).reset_index(drop=True)
    if time_format is not None:
        readings = [_parsed(text, time_format)]
    elif text.str.contains(r"^\d{1,2}[./-]\d{1,2}[./-]\d").any():
        text = text.str.replace(r"^(\d{1,2}[./-]\d{1,2}[./-])(\d{2})\b", r"\g<1>20\2", regex=True)
        readings = [
            _year_first(text.str.replace(DAY_AND_MONTH, one, regex=True)) for one in READINGS
        ]
    else:
        readings = [_parsed(text, "mixed")]
    faults = [(one.isna() & text.notna()).to_numpy() for one in readings]
    whole = [one for one, fault in zip(readings, faults, strict=True) if not fault.any()]
    if not whole:
        row = max(int(fault.argmax()) for fault in faults)
        raise InputError(
            f"{place(row)}: {cells.name!r} is {cells.iloc[row]!r}, which is not a time like the "
            f"others. Correct the cell. {FIX}."
        )
    if (differs := ((whole[0] != whole[-1]) & text.notna()).to_numpy()).any():
        row = int(differs.argmax())
        raise InputError(
            f"{place(row)}: {cells.name!r} is {cells.iloc[row]!r}, an ambiguous date, as no row "
            f"shows whether the day or the month comes first. {FIX}."
        )
    return (whole[0] - whole[0].min()).dt.total_seconds().to_numpy()


def _year_first(text: pd.Series) -> pd.Series:
    """pandas would read month 13 as a day."""
    return _parsed(text.mask(text.str.match(r"\d{4}-(1[3-9]|[2-9]\d)-").fillna(False)), "mixed")


def _parsed(text: pd.Series, time_format: str) -> pd.Series:
    try:
        with warnings.catch_warnings(action="ignore"):
            return pd.to_datetime(text, format=time_format, utc=True, errors="coerce")
    except (ValueError, TypeError) as error:
        raise InputError(f"time_format is {time_format!r}: {error}. {FIX}.") from error
