"""Logs as tables with one row a step, in CSV and Parquet files."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from modularl_td3.datasets.recording import Field, Growing, Recording, counted_row
from modularl_td3.datasets.rewards import with_placeholder, with_table
from modularl_td3.datasets.roles import USUAL_NAMES, Names, Slot, assign, wanted_names
from modularl_td3.datasets.timestamps import seconds
from modularl_td3.errors import InputError, import_extra
from modularl_td3.storage.tables import encoding_hint, find_columns, numbers, read_parts

PARQUET_ROWS = 1 << 16
EPISODE, STEP = ("episode",), ("step",)


class TableOptions(NamedTuple):
    reward: Callable[[pd.DataFrame], Any] | None = None
    time_format: str | None = None


def read_csv(path: Path, given: Names, options: TableOptions, encoding: str) -> Recording:
    # An episode's name is text, though the first thousands may look like numbers.
    as_text = [*given.get(EPISODE, USUAL_NAMES["episode"])]
    as_text += given.get(STEP, USUAL_NAMES["step"]) if options.time_format else ()
    parts, rows = read_parts(path, wanted_names(given), text=as_text, encoding=encoding), Growing()

    def numbered(tables: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        for part in tables:
            rows.append(part.index.to_numpy())
            yield part

    def place(row: int) -> str:
        return f"{path}, row {rows.array()[row]}"

    with closing(parts):
        first = next(parts)
        if options.reward:
            first, given = with_placeholder(pd.concat([first, *parts]), given)
        try:
            found = _assign(path, given, first)
        except InputError as error:
            raise InputError(f"{error} {encoding_hint(''.join(first.columns))}".strip()) from None
        fields = _gather(path, found, numbered(itertools.chain([first], parts)), options, place)
    recording = Recording(str(path), fields, place)
    return with_table(recording, first, given) if options.reward else recording


def read_frame(
    table: pd.DataFrame, given: Names, options: TableOptions, source: str = "the DataFrame"
) -> Recording:
    """A named index counts as a column, and so does one of times."""
    if isinstance(table.index, pd.DatetimeIndex | pd.TimedeltaIndex) and not table.index.name:
        table = table.rename_axis("index")
    table = table.reset_index(drop=not any(table.index.names)).rename(columns=str)
    table.attrs, place = {"path": source}, partial(counted_row, source)
    if options.reward:
        table, given = with_placeholder(table, given)
    fields = _gather(source, _assign(source, given, table), iter([table]), options, place)
    recording = Recording(source, fields, place)
    return with_table(recording, table, given) if options.reward else recording


def read_parquet(path: Path, given: Names, options: TableOptions) -> Recording:
    """Read the named columns a few at a time. `pandas.read_parquet` needs 3 times their size."""
    parquet = import_extra("pyarrow.parquet", extra="data", purpose=f"reading {path.name}")
    from pyarrow import ArrowException

    def framed(columns: Any, start: int = 0) -> pd.DataFrame:
        # Without pandas's metadata, an index is a column like any other.
        part = columns.to_pandas(ignore_metadata=True, split_blocks=True, use_threads=False)
        part.index += start
        part.attrs = {"path": str(path)}
        return part

    def parts(names: list[str]) -> Iterator[pd.DataFrame]:
        start = 0
        for batch in file.iter_batches(PARQUET_ROWS, columns=names, use_threads=False):
            yield framed(batch, start)
            start += len(batch)

    fields: dict[Slot, Field] = {}
    place = partial(counted_row, path)
    try:
        if options.reward:
            return read_frame(pd.read_parquet(path), given, options, str(path))
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16) as file:
            header = framed(file.schema_arrow.empty_table())
            for slot, names in _assign(path, given, header).items():
                fields |= _gather(
                    path, {slot: names}, parts(names), options, place, file.metadata.num_rows
                )
    except (OSError, ArrowException) as error:
        raise InputError(
            f"{path} cannot be read as Parquet ({error}). Use a whole copy of the file."
        ) from error
    return Recording(str(path), fields, place)


def _assign(path: object, given: Names, table: pd.DataFrame) -> Names:
    return assign(given, lambda name: _in_order(find_columns(table, name)), list(table), path)


def _gather(
    path: object,
    found: Names,
    parts: Iterator[pd.DataFrame],
    options: TableOptions,
    place: Callable[[int], str],
    rows: int = 0,
) -> dict[Slot, Field]:
    grown = {slot: Growing(rows) for slot in found if slot != EPISODE}
    episodes: list[pd.DataFrame] = []
    times: list[pd.Series] = []
    labels: dict[Slot, list[str]] = {}
    for part in parts:
        if part.empty:
            continue
        if STEP in grown and not episodes and _is_timestamp(part, found[STEP], options):
            del grown[STEP]
        # Only all rows together tell the day from the month.
        if STEP in found and STEP not in grown:
            first, *rest = (part[name].astype("string") for name in found[STEP])
            times.append(first.str.cat(rest, sep=" ") if rest else first)  # a date and a time
        episodes.append(
            pd.DataFrame({name: _stripped(part[name]) for name in found.get(EPISODE, ())})
        )
        for slot, array in grown.items():
            values, names = _values(slot[0], part, found[slot])
            if labels.setdefault(slot, names) != names:
                raise _uneven(path, part.index[0], found[slot][0])
            array.append(values)
    if not episodes:
        raise InputError(f"{path} has a header but no rows. Check the log.")
    fields = {slot: Field(array.array(), labels[slot]) for slot, array in grown.items()}
    if times:
        fields[STEP] = Field(
            seconds(pd.concat(times), options.time_format, place)[:, None],
            [" and ".join(found[STEP])],
        )
    if EPISODE in found:
        ids = pd.concat(episodes).groupby(found[EPISODE], sort=False).ngroup()  # NaN for a blank
        fields[EPISODE] = Field(ids.to_numpy(), [" and ".join(found[EPISODE])])
    return fields


def _is_timestamp(part: pd.DataFrame, names: list[str], options: TableOptions) -> bool:
    first = next(iter(part[names[0]].dropna()), None)
    has_marks = re.search(r"\d:\d|\d[./-]\w+[./-]\d|\d [a-z]{3}|[a-z]{3} \d", str(first), re.I)
    is_text = not isinstance(first, Real | pd.Timestamp | pd.Timedelta)
    return bool(options.time_format or (is_text and has_marks))


def _stripped(cells: pd.Series) -> pd.Series:
    return cells.str.strip() if pd.api.types.is_string_dtype(cells) else cells


def _in_order(names: list[str]) -> list[str]:
    """Columns that differ only in a number go by it: q2 comes before q10, wherever they stand."""
    if len({re.sub(r"\d+", "", name.lower()) for name in names}) > 1:
        return names
    return sorted(names, key=lambda name: list(map(int, re.findall(r"\d+", name))))


def _values(role: str, part: pd.DataFrame, names: list[str]) -> tuple[np.ndarray, list[str]]:
    """Return [rows, numbers], and the name of each number."""
    columns: list[np.ndarray] = []
    labels: list[str] = []
    for name in names:
        values = _column(role, part, name)
        columns.extend(values.T if values.ndim > 1 else [values])
        labels += [f"{name}[{i}]" for i in range(values.shape[1])] if values.ndim > 1 else [name]
    with np.errstate(over="ignore"):  # it becomes infinite, and is named with its row
        return np.array(columns, np.float64 if role == "step" else np.float32).T, labels


def _column(role: str, part: pd.DataFrame, name: str) -> np.ndarray:
    cells = part[name]
    if isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "biuf":
        return cells.to_numpy()
    if role == "step" and cells.dtype.kind in "mM":
        since = cells if cells.dtype.kind == "m" else cells - pd.Timestamp(0, tz=cells.dt.tz)
        return since.dt.total_seconds().to_numpy()
    if cells.dtype != object or not isinstance(cells.iloc[0], np.ndarray | list):
        return numbers(part, name)
    # Parquet and a DataFrame can hold a list in each cell.
    lists, size = list(map(np.asarray, cells)), len(cells.iloc[0])
    for row, cell in zip(part.index.tolist(), lists, strict=True):
        if cell.shape != (size,) or cell.dtype.kind not in "biuf":
            raise _uneven(part.attrs["path"], row, name)
    return np.concatenate(lists).reshape(len(lists), size)


def _uneven(path: object, row: int, name: str) -> InputError:
    return InputError(
        f"{counted_row(path, row)}: {name!r} is not a flat list of as many numbers as "
        "in the other rows. Correct or remove the row."
    )
