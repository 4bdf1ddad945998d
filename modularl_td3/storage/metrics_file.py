"""A run's metrics as CSV: a header, then one row of numbers for each logged step."""

import csv
import io
import math
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import SupportsFloat

import numpy as np

from modularl_td3.errors import InputError
from modularl_td3.storage.atomic import atomic_write, writing

Row = dict[str, str]


class MetricsFile:
    """Starts a metrics file, or continues one. `columns` come first, and others as they appear.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     metrics = MetricsFile(f"{folder}/metrics.csv", ["step", "eval_return"])
    ...     metrics.append({"step": 100})
    ...     metrics.append({"step": 200, "eval_return": -1.5})
    ...     read_metrics(metrics.path)["eval_return"].tolist()
    [nan, -1.5]
    """

    def __init__(self, path: str | Path, columns: Iterable[str] = ()) -> None:
        self.path = Path(path)
        existing, rows = _read(self.path) if self.path.exists() else ([], [])
        self._replace(list(dict.fromkeys(["step", *existing, *columns])), rows)

    def append(self, row: Mapping[str, SupportsFloat | None]) -> None:
        """Write a row through to the file. Missing values are left blank."""
        if row.get("step") is None:
            raise ValueError(f"A row needs a step, but is {row}.")
        if new := [column for column in row if column not in self.columns]:
            _, rows = _read(self.path)
            self._replace([*self.columns, *new], rows)
        with writing(self.path), self.path.open("ab") as file:
            file.write(_line(_cell(row.get(column)) for column in self.columns))

    def rewind(self, step: int) -> None:
        """Drop what was logged after `step`, which a resumed run is about to log again."""
        _, rows = _read(self.path)
        self._replace(self.columns, (row for row in rows if float(row["step"]) <= step))

    def _replace(self, columns: list[str], rows: Iterable[Row]) -> None:
        with atomic_write(self.path) as file:
            file.write(_line(columns))
            file.writelines(_line(row.get(column, "") for column in columns) for row in rows)
        self.columns = columns


def read_metrics(path: str | Path) -> dict[str, np.ndarray]:
    """Return each column as floats, with NaN for blanks. The run may still be writing."""
    columns, rows = _read(Path(path))
    return {name: np.array([float(row[name] or math.nan) for row in rows]) for name in columns}


def _read(path: Path) -> tuple[list[str], list[Row]]:
    try:
        text = path.read_bytes().decode("utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    # A last line without its newline was torn by a kill, and may end in half a number.
    lines = csv.reader(line for line in io.StringIO(text, newline="") if line[-1] in "\r\n")
    columns = next(lines, ["step"])
    if "step" not in columns:
        raise InputError(f"{path} has no 'step' column in line 1. Fix that line or move the file.")
    try:
        return columns, [_row(columns, cells) for cells in lines if cells]
    except (ValueError, csv.Error) as error:
        raise InputError(
            f"{path} is damaged: line {lines.line_num} is not a row of {len(columns)} numbers "
            "or blanks with a step. Remove that line."
        ) from error


def _row(columns: list[str], cells: list[str]) -> Row:
    row = dict(zip(columns, cells, strict=True))
    for cell in [row["step"], *filter(None, cells)]:
        float(cell)  # raises unless it is a number
    return row


def _cell(value: SupportsFloat | None) -> str:
    if value is None:
        return ""
    return str(int(value) if isinstance(value, Integral) else float(value))


def _line(cells: Iterable[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(cells)  # it quotes only the line breaks that it ends a line with
    return line.getvalue().removesuffix("\r\n").encode() + b"\n"
