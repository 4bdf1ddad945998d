"""CSV tables as people save them: under a title, with semicolons, with decimal commas."""

import csv
import itertools
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd

from modularl_td3.errors import InputError

SEPARATORS = ",;\t| "
HEAD_LINES = 200  # the header is among these
PART_ROWS = 1 << 14
WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
WORDS |= dict.fromkeys(("", "na", "n/a", "#n/a", "null", "none"), "nan")
OTHER_MARK = {".": ",", ",": "."}


def read_table(
    path: str | Path, expected: Iterable[str], *, text: Iterable[str] = ()
) -> pd.DataFrame:
    """Read the table under the header that has most of the `expected` names or `*` patterns.

    The index is each row's number in the file, from 1. Empty rows are left out. The columns that
    `text` names are not converted.
    """
    return pd.concat(read_parts(path, expected, text=text))


def read_parts(
    path: str | Path, expected: Iterable[str], *, text: Iterable[str] = (), encoding: str = "utf-8"
) -> Generator[pd.DataFrame, None, None]:
    """Yield the table of `read_table` some rows at a time, and at least once."""
    encoding = "utf-8-sig" if encoding == "utf-8" else encoding
    with (
        _naming_faults(path),
        Path(path).open(encoding=encoding, errors="backslashreplace") as file,
    ):
        head = list(itertools.islice(file, HEAD_LINES))
        separator, above, names, body = _find_header(path, head, list(expected))
        cells = [cell.strip() for row in body for cell in row]
        decimal = "," if _is_decimal(cells, ",") and not _is_decimal(cells, ".") else "."
        rows = [row for row in body if any(row)]
        has_units = len(rows) > 1 and rows[0] is body[0] and _is_units(*rows[:2])
        if rows and _is_numbered_by_r(head[above + 1], len(names), rows):
            names = ["", *names]
        skipped = above + 1 + has_units
        file.seek(0)
        width = _width(path, file, separator, skipped, names)
        file.seek(0)
        unconverted = {found for name in text for found in _matches(name, names)}
        parts = pd.read_csv(
            file,
            sep=separator,
            decimal=decimal,
            skiprows=skipped,
            names=range(width),
            index_col=False,
            skipinitialspace=True,
            skip_blank_lines=False,  # they count as rows
            dtype={place: str for place, name in enumerate(names) if name in unconverted},
            keep_default_na=False,
            na_values=[""],
            chunksize=PART_ROWS,
            low_memory=False,
        )
        for part in parts:
            part = part.iloc[:, : len(names)].set_axis(names, axis=1)
            part.index += skipped + 1
            if part.iloc[:, 0].hasnans:
                part = part.dropna(how="all")
            part.attrs = {"path": str(path), "decimal": decimal}
            yield part


def _width(
    path: str | Path, lines: Iterator[str], separator: str, skipped: int, names: list[str]
) -> int:
    """Return the most cells in a row. pandas would shift, drop or swallow those that do not fit."""
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    named, widest = len(names), 0
    fix = "Give each row one cell a column, and put a cell with the separator in quotes."
    for number, row in enumerate(itertools.islice(rows, skipped, None), start=skipped + 1):
        widest = max(widest, len(row))
        if len(row) > named and any(cell.strip() for cell in row[named:]):
            raise InputError(
                f"{path} is not a regular table: row {number} has {len(row)} cells, but its header "
                f"{named}. {fix}"
            )
        if rows.line_num != number and (start := _swallowed(row, separator, named)):
            raise InputError(
                f"{path}, row {number}: the quote before {start!r} is not closed in its line, so "
                "the cell would swallow the rows after it. Remove that quote, or close it."
            )
    if widest and any(names[widest:]):
        raise InputError(
            f"{path} has {named} names in its header, but at most {widest} cells in a row, so the "
            f"columns cannot be told. {fix}"
        )
    return max(widest, named)


def _swallowed(row: list[str], separator: str, width: int) -> str | None:
    """Return the start of a cell if its lines, unquoted, would be whole rows."""
    whole = max(width - 1, 1)
    if any(line.count(separator) >= whole for line in separator.join(row).split("\n")[1:]):
        cells = (cell for cell in row if "\n" in cell and cell.count(separator) >= whole)
        return next((cell.partition("\n")[0] for cell in cells), None)
    return None


def _is_units(row: list[str], following: list[str]) -> bool:
    """Whether a row has words, and no number, where the next one has numbers."""
    numeric = [_is_number(cell.replace(",", ".")) for cell in (*row, *following)]
    words = [
        cell for cell, number in zip(row, numeric[len(row) :], strict=False) if number and cell
    ]
    return not any(numeric[: len(row)]) and len(words) > 1


def _is_numbered_by_r(line: str, named: int, rows: list[list[str]]) -> bool:
    """`write.table` starts each row with its name in quotes, and has no heading for those."""
    return line.startswith('"') and all(len(row) == named + 1 and row[-1] for row in rows)


def encoding_hint(text: str) -> str:
    is_misread = "\0" in text or re.search(r"\\x[89a-f][0-9a-f]", text)
    hint = 'It is not UTF-8 text. Save it so, or give its encoding, such as "utf-16" or "cp1252".'
    return hint if is_misread else ""


@contextmanager
def _naming_faults(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    except (LookupError, UnicodeError) as error:
        raise InputError(f"{path} cannot be decoded ({error}). Check its encoding.") from error
    except (csv.Error, pd.errors.ParserError) as error:
        raise InputError(
            f"{path} is not a regular table: {str(error).strip().rpartition('C error: ')[2]}. "
            "Close each quote in the line that opens it."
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
    if (plain := plain_numbers(table, column)) is not None:
        return plain
    text = cells.astype(object).fillna("").astype(str).str.strip().str.lower()
    text = text.str.replace("−", "-").replace(WORDS)
    other = OTHER_MARK[_decimal(table)]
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


def plain_numbers(table: pd.DataFrame, column: str) -> np.ndarray | None:
    """Return a column whose every cell is blank or as Python writes a number, and else None."""
    cells = table[column]
    with suppress(ValueError, TypeError):
        if cells.dtype.kind in "iuf" or (cells.dtype.kind != "b" and _decimal(table) == "."):
            return cells.to_numpy().astype(np.float64)
    return None


def _find_header(
    path: str | Path, head: list[str], expected: list[str]
) -> tuple[str, int, list[str], list[list[str]]]:
    """Return the separator, the number of rows above the header, its names and the rows below."""
    best, found = (0, 0), None
    pieces = (re.escape(max(name.strip().casefold().split("*"), key=len)) for name in expected)
    mentions = re.compile("|".join(pieces)).search
    for separator in (one for one in SEPARATORS if one == "," or one in "".join(head)):
        rows = list(csv.reader(head, delimiter=separator, skipinitialspace=True))
        for above, row in enumerate(rows):
            if not mentions(separator.join(row).casefold()):
                continue
            names = [cell.strip() for cell in row]
            if names and re.match(r"[#%]( |$)", names[0]) and (separator == " " or names[0][1:]):
                names = [*names[0][1:].split(None, 0), *names[1:]]  # as numpy.savetxt marks it
            # A title may hold a name too, and spaces split it into many cells.
            hits = sum(bool(_matches(name, names)) for name in expected)
            score = (hits, len(names) if separator != " " else 0)
            if hits and score > best:
                best, found = score, (separator, above, names, rows[above + 1 :])
    if found:
        return found
    if not (first := next((line.strip() for line in head if line.strip()), "")):
        raise InputError(f"{path} is empty. It needs a header row and rows of numbers.")
    if hint := encoding_hint("".join(head)):
        raise InputError(
            f"{path} has no header row with {' or '.join(map(repr, expected))}. {hint}"
        )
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


def _decimal(table: pd.DataFrame) -> str:
    return table.attrs.get("decimal", ".")


def _is_decimal(cells: Iterable[str], mark: str) -> bool:
    """Whether some cell is a number in which `mark` can only be the decimal mark."""
    fraction = re.compile(rf"(?!{_grouped(mark)}$)[-+]?\d*[{mark}]\d+([eE][-+]?\d+)?")
    return any(fraction.fullmatch(cell) for cell in cells if mark in cell)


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
