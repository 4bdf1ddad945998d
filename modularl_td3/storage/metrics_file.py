"""A run's metrics as CSV: a header, then one row of numbers for each logged step.

Only reading needs pandas, so a new run does not import it.
"""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np

from modularl_td3.console import printable
from modularl_td3.errors import InputError
from modularl_td3.storage.atomic import atomic_write, writing

Row = dict[str, str]

COLUMNS = (
    *("step", "seconds", "steps_per_second", "updates", "episodes"),
    *("episode_return", "eval_return"),
)
NUMBER = re.compile(r"[-+−]?(\d*([., ]\d{3})*[.,]?\d*(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
FORMULA_STARTS = ("=", "+", "-", "@")


class MetricsFile:
    """Starts a metrics file, or continues one. `columns` come first, and others as they appear.

    A file that was saved by another program is put back into shape, and keeps its notes.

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
        self._columns = ["step", *map(_heading, columns)]
        self._rows: list[Row] = []
        self._written = 0  # the file's size, unless somebody else has changed it
        self._load()

    def append(self, row: Mapping[str, SupportsFloat | None]) -> None:
        """Write a row through to the file. Missing values are left blank."""
        if row.get("step") is None:
            raise ValueError(f"A row needs a step, but is {row}.")
        cells = {_heading(name): _cell(value) for name, value in row.items()}
        if self._size() != self._written:  # somebody has saved it during the run
            self._load()
        if not cells.keys() <= set(self._columns):
            self._replace([*self._columns, *cells], self._rows)
        with writing(self.path), self.path.open("ab", buffering=0) as file:
            try:
                line = self._line(cells)
                while line:
                    line = line[file.write(line) :]
            except OSError:  # half a number would pass for a whole one
                file.truncate(self._written)
                raise
            self._written = file.tell()
        self._rows.append(cells)

    def rewind(self, step: int) -> None:
        """Drop what was logged after `step`, which a resumed run is about to log again."""
        self._replace(self._columns, [row for row in self._rows if float(row["step"]) <= step])

    def _load(self) -> None:
        if not self.path.exists():
            self._replace(self._columns, self._rows)
            return
        texts = _cells(*_read(self.path, text=["*"]))  # so that every digit and note is kept
        cells = {_heading(name): column for name, column in texts.items()}
        rows = [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
        self._replace(["step", *cells, *self._columns], rows)

    def _replace(self, columns: list[str], rows: list[Row]) -> None:
        columns = list(dict.fromkeys(columns))
        with atomic_write(self.path) as file:
            file.write(_line(map(spreadsheet_text, columns)))
            file.writelines(_line(row.get(name, "") for name in columns) for row in rows)
            written = file.tell()
        self._columns, self._rows, self._written = columns, rows, written

    def _line(self, row: Row) -> bytes:
        return _line(row.get(name, "") for name in self._columns)

    def _size(self) -> int | None:
        with writing(self.path):
            return self.path.stat().st_size if self.path.exists() else None


def read_metrics(path: str | Path) -> dict[str, np.ndarray]:
    """Return each column of numbers in the order of the steps, with NaN for blanks.

    The run may still be writing.
    """
    return _read(Path(path))[1]


def spreadsheet_text(text: str) -> str:
    """A spreadsheet would run =1+1 or -x as a formula, but not after an apostrophe."""
    return f"'{text}" if text.lstrip("' ").startswith(FORMULA_STARTS) else text


def _read(path: Path, text: Iterable[str] = ()) -> tuple[Any, dict[str, np.ndarray]]:
    """Return the table, with a user's notes, and its columns of numbers."""
    from modularl_td3.storage.tables import numbers, plain_numbers, read_table

    table = read_table(path, COLUMNS, text=text)
    if _ends_in_half_a_row(path):
        table = table.iloc[:-1]
    table = table.loc[:, (table.columns != "") | table.notna().any().to_numpy()]
    names = _names(path, list(table.columns))
    table.columns = names
    values = {}
    for name in names:
        if (plain := plain_numbers(table, name)) is not None:
            values[name] = plain
        elif _is_metric(name, table[name].dropna().astype(str).tolist()):
            values[name] = numbers(table, name).astype(np.float64)
    if (stepless := table.index[~np.isfinite(values["step"])]).size:
        raise InputError(f"{path}, row {stepless[0]} has no step. Remove that row.")

    order = np.argsort(values["step"], kind="stable")
    return table.iloc[order], {name: column[order] for name, column in values.items()}


def _cells(table: Any, values: dict[str, np.ndarray]) -> dict[str, list[str]]:
    """Return every column as we would write it."""
    texts = {name: table[name].fillna("").tolist() for name in table}
    return texts | {k: list(map(_respelt, texts[k], one.tolist())) for k, one in values.items()}


def _ends_in_half_a_row(path: Path) -> bool:
    """A power cut may tear the last line. An editor may only have dropped its line break."""
    *lines, last = path.read_bytes().split(b"\n")
    fewest = min((line.count(b",") for line in lines if line.strip()), default=0)
    return bool(last.strip(b"\0\r\t ,")) and last.count(b",") < fewest


def _names(path: Path, headings: list[str]) -> list[str]:
    """Undo `spreadsheet_text` and a style such as "Eval Return", and name what has no heading."""
    names = []
    are_all_restyled = {*headings}.isdisjoint(COLUMNS)
    for position, name in enumerate(headings, start=1):
        if name[:1] == "'" and spreadsheet_text(name[1:]) == name:
            name = name[1:]
        plain = name.lower().replace(" ", "_")
        if (are_all_restyled or plain in COLUMNS) and plain not in headings:
            name = plain
        if name in names:
            raise InputError(f"{path} has two columns named {name!r}. Rename or remove one.")
        names.append(name or f"column {position}")
    if "step" not in names:
        raise InputError(f"{path} has no 'step' column. Put that heading back.")
    return names


def _is_metric(name: str, cells: list[str]) -> bool:
    """Among numbers, a word is a mistake. Among words, a number is a note."""
    words = sum(not NUMBER.fullmatch(cell.strip()) for cell in cells if cell)
    return name in COLUMNS or not words or 2 * words < sum(map(bool, cells))


def _respelt(cell: str, value: float) -> str:
    if math.isnan(value) and not cell.strip():
        return ""
    return cell if re.fullmatch(r"-?\d+", cell) else str(value)


def _heading(name: str) -> str:
    return printable(name).strip()


def _cell(value: SupportsFloat | None) -> str:
    if value is None:
        return ""
    return str(int(value) if isinstance(value, Integral) else float(value))


def _line(cells: Iterable[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(cells)  # it quotes only the line breaks that it ends a line with
    return line.getvalue().removesuffix("\r\n").encode() + b"\n"
