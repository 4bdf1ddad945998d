"""Logs as tables with one row a step, in CSV and Parquet files."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from modularl_td3.errors import InputError, import_extra
from modularl_td3.replay.logged.recording import Field, Growing, Recording
from modularl_td3.replay.logged.roles import Names, Slot, assign, wanted_names
from modularl_td3.storage.tables import PART_ROWS, find_columns, numbers, read_parts


def read_csv(path: Path, given: Names) -> Recording:
    return _gather(path, given, read_parts(path, wanted_names(given)), counting="")


def read_parquet(path: Path, given: Names) -> Recording:
    return _gather(path, given, _parquet_parts(path), counting=" (counting from 0)")


def _parquet_parts(path: Path) -> Iterator[pd.DataFrame]:
    """`pandas.read_parquet` would hold the whole table twice."""
    parquet = import_extra("pyarrow.parquet", extra="data", purpose=f"reading {path.name}")
    from pyarrow import ArrowException

    try:
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16) as file:
            batches = file.iter_batches(PART_ROWS, use_threads=False)
            start = 0
            for batch in batches if file.metadata.num_rows else [file.read()]:
                part = batch.to_pandas(ignore_metadata=True)  # an index stays a column
                part.index += start
                part.attrs = {"path": str(path)}
                start += len(part)
                yield part
    except (OSError, ArrowException) as error:
        raise InputError(
            f"{path} cannot be read as Parquet ({error}). Use a whole copy of the file."
        ) from error


def _gather(path: Path, given: Names, parts: Iterator[pd.DataFrame], counting: str) -> Recording:
    first = next(parts)
    found = assign(given, lambda name: _in_order(find_columns(first, name)), list(first), path)
    episode_columns = found.pop(("episode",), [])
    grown: dict[Slot, Growing] = defaultdict(Growing)
    rows, episodes, labels = Growing(), [], {}
    for part in itertools.chain([first], parts):
        if part.empty:
            continue
        rows.append(part.index.to_numpy())
        episodes.append(pd.DataFrame({name: _stripped(part[name]) for name in episode_columns}))
        for slot, names in found.items():
            values, names = _values(slot[0], part, names)
            if labels.setdefault(slot, names) != names:
                raise _uneven(path, part.index[0], found[slot][0])
            grown[slot].append(values)
    if not grown:
        raise InputError(f"{path} has a header but no rows. Check the log.")
    fields = {slot: Field(grown[slot].array(), labels[slot]) for slot in found}
    if episode_columns:
        ids = pd.concat(episodes).groupby(episode_columns, sort=False).ngroup()  # NaN for a blank
        fields["episode",] = Field(ids.to_numpy(), [" and ".join(episode_columns)])
    numbered = rows.array()
    return Recording(str(path), fields, lambda row: f"{path}, row {numbered[row]}{counting}")


def _stripped(cells: pd.Series) -> pd.Series:
    return cells.str.strip() if pd.api.types.is_string_dtype(cells) else cells


def _in_order(names: list[str]) -> list[str]:
    """Columns that differ only in a number go by it: q2 comes before q10, wherever they stand."""
    if len({re.sub(r"\d+", "", name.lower()) for name in names}) > 1:
        return names
    return sorted(names, key=lambda name: list(map(int, re.findall(r"\d+", name))))


def _values(role: str, part: pd.DataFrame, names: list[str]) -> tuple[np.ndarray, list[str]]:
    """Return [rows, numbers], and the name of each number."""
    columns, labels = [], []
    for name in names:
        values = _column(role, part, name)
        columns.extend(values.T if values.ndim > 1 else [values])
        labels += [f"{name}[{i}]" for i in range(values.shape[1])] if values.ndim > 1 else [name]
    with np.errstate(over="ignore"):  # it becomes infinite, and is named with its row
        return np.array(columns, np.float64 if role == "step" else np.float32).T, labels


def _column(role: str, part: pd.DataFrame, name: str) -> np.ndarray:
    cells = part[name]
    if role == "step" and cells.dtype.kind in "mM":
        since = cells if cells.dtype.kind == "m" else cells - pd.Timestamp(0, tz=cells.dt.tz)
        return since.dt.total_seconds().to_numpy()
    if cells.dtype != object or not isinstance(cells.iloc[0], np.ndarray):
        return numbers(part, name)
    # Parquet can hold a list in each cell.
    lists, size = cells.tolist(), len(cells.iloc[0])
    for row, cell in zip(part.index.tolist(), lists, strict=True):
        if cell is None or len(cell) != size or cell.dtype.kind not in "biuf":
            raise _uneven(part.attrs["path"], row, name)
    return np.concatenate(lists).reshape(len(lists), size)


def _uneven(path: object, row: int, name: str) -> InputError:
    return InputError(
        f"{path}, row {row} (counting from 0): {name!r} is not a flat list of as many numbers as "
        "in the other rows. Correct or remove the row."
    )
