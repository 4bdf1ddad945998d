"""CSV tables as people save them: under a title, with semicolons, with decimal commas."""

import csv
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from modularl_td3.errors import InputError

SEPARATORS = ",;\t| "
HEAD_LINES = 200  # the header is among these
PART_ROWS = 1 << 14
TRUTH_VALUES = {"true": "1", "yes": "1", "false": "0", "no": "0"}
OTHER_MARK = {".": ",", ",": "."}


def read_table(path: str | Path, expected: Iterable[str], *, as_text: bool = False) -> pd.DataFrame:
    """Read the table under the header that has most of the `expected` names or `*` patterns.

    The index is each row's number in the file, from 1. Empty rows are left out.
    """
    return pd.concat(read_parts(path, expected, as_text=as_text))


def read_parts(
    path: str | Path, expected: Iterable[str], *, as_text: bool = False
) -> Iterator[pd.DataFrame]:
    """Yield the table of `read_table` some rows at a time, and at least once."""
    with (
        _naming_faults(path),
        Path(path).open(encoding="utf-8-sig", errors="backslashreplace") as file,
    ):
        head = list(itertools.islice(file, HEAD_LINES))
        separator, above, names, body = _find_header(path, head, list(expected))
        cells = pd.Series([cell.strip() for row in body for cell in row], dtype=object)
        decimal = "," if _is_decimal(cells, ",") and not _is_decimal(cells, ".") else "."
        file.seek(0)
        parts = pd.read_csv(
            file,
            sep=separator,
            decimal=decimal,
            skiprows=above,
            index_col=False,
            skipinitialspace=True,
            skip_blank_lines=False,  # they count as rows
            dtype=str if as_text else None,
            keep_default_na=not as_text,
            na_values=[""],
            chunksize=PART_ROWS,
            low_memory=False,
        )
        while (part := _next_part(parts)) is not None:
            part.columns = pd.Index(names)
            part.index += above + 2
            if part.iloc[:, 0].hasnans:
                part = part.dropna(how="all")
            part.attrs = {"path": str(path), "decimal": decimal}
            yield part


def _next_part(parts: Iterator[pd.DataFrame]) -> pd.DataFrame | None:
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)  # pandas would drop the cells
        return next(parts, None)


@contextmanager
def _naming_faults(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    except (csv.Error, pd.errors.ParserError, pd.errors.ParserWarning) as error:
        cause = str(error).strip().rpartition("C error: ")[2]
        if isinstance(error, Warning):
            cause = "its rows have more cells than its header"
        raise InputError(
            f"{path} is not a regular table: {cause}. Give each row one cell a column, and put "
            "a cell that holds the separator in quotes."
        ) from error


def find_columns(table: pd.DataFrame, name: str) -> list[str]:
    """Return the columns that a name or a `*` pattern stands for, as the file spells them."""
    found = _matches(name, list(table.columns))
    if len(set(found)) < len(found) or (len(found) > 1 and "*" not in name):
        raise InputError(
            f"{table.attrs['path']} has several columns for {name!r}: "
            f"{', '.join(map(repr, found))}. Rename or remove all but one of each name."
        )
    return found


def numbers(table: pd.DataFrame, column: str) -> np.ndarray:
    """Return a column as numbers, with NaN for blanks. True and false are 1 and 0."""
    cells = table[column]
    if isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "biuf":
        return cells.to_numpy()
    text = cells.astype(object).fillna("").astype(str).str.strip().str.lower()
    text = text.str.replace("−", "-").replace(TRUTH_VALUES).replace("", "nan")
    decimal = table.attrs.get("decimal", ".")
    other = OTHER_MARK[decimal]
    if not _is_decimal(text, other):
        doubtful = text.str.fullmatch(_grouped(other))
        if doubtful.any():
            raise InputError(
                f"{_cell(table, column, int(doubtful.argmax()))}, where {other!r} may mark "
                "decimals or thousands. Save the numbers without a thousands separator."
            )
    text = text.str.replace(",", ".")
    try:
        return text.to_numpy(dtype=object).astype(np.float64)
    except ValueError:
        first = next(row for row, cell in enumerate(text) if not _is_number(cell))
        raise InputError(
            f"{_cell(table, column, first)}, which is not a plain number such as -1234.5. "
            "Correct the cell, or remove the row if it holds no data."
        ) from None


def _find_header(
    path: str | Path, head: list[str], expected: list[str]
) -> tuple[str, int, list[str], list[list[str]]]:
    """Return the separator, the number of rows above the header, its names and the rows below."""
    best, found = (0, 0), None
    for separator in SEPARATORS:
        rows = list(csv.reader(head, delimiter=separator, skipinitialspace=True))
        for above, row in enumerate(rows):
            names = [cell.strip() for cell in row]
            # A title may hold a name too, and spaces split it into many cells.
            hits = sum(bool(_matches(name, names)) for name in expected)
            score = (hits, len(names) if separator != " " else 0)
            if hits and score > best:
                best, found = score, (separator, above, names, rows[above + 1 :])
    if found:
        return found
    if not (first := next((line.strip() for line in head if line.strip()), "")):
        raise InputError(f"{path} is empty. It needs a header row and rows of numbers.")
    if "\0" in "".join(head):
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.")
    raise InputError(
        f"{path} has no header row with {' or '.join(map(repr, expected))} in its first "
        f"{HEAD_LINES} lines, and starts with {first[:200]!r}. Check the names of its columns."
    )


def _matches(name: str, columns: Sequence[str]) -> list[str]:
    """The exact spelling wins, since x and X may be two quantities."""
    name = name.strip()
    if name in columns:
        return [column for column in columns if column == name]
    pattern = ".*".join(map(re.escape, name.split("*")))
    return [column for column in columns if re.fullmatch(pattern, column)] or [
        column for column in columns if re.fullmatch(pattern, column, re.IGNORECASE)
    ]


def _is_decimal(cells: pd.Series, mark: str) -> bool:
    """Whether some cell is a number in which `mark` can only be the decimal mark."""
    fractions = cells[cells.str.fullmatch(rf"[-+]?\d*[{mark}]\d+([eE][-+]?\d+)?").astype(bool)]
    return not fractions.str.fullmatch(_grouped(mark)).all()


def _grouped(mark: str) -> str:
    return rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}"


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _cell(table: pd.DataFrame, column: str, position: int) -> str:
    return (
        f"{table.attrs['path']}, row {table.index[position]}: "
        f"{column!r} is {table[column].iloc[position]!r}"
    )
