"""A reward that the user computes from a table's other columns."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import pandas as pd

from modularl_td3.datasets.episodes import Ends
from modularl_td3.datasets.recording import Field, Recording, cast
from modularl_td3.datasets.roles import Names
from modularl_td3.errors import InputError
from modularl_td3.storage.tables import find_columns, numbers

REWARD, POSITION = ("reward",), ("position",)
COLUMN, INDEX = "reward(log)", "row of the log"


def with_placeholder(table: pd.DataFrame, given: Names) -> tuple[pd.DataFrame, Names]:
    """Return the table with a column of zeros, and the names with that as the reward."""
    if REWARD in given:
        raise InputError("The reward is given as a function and in columns too. Drop one of them.")
    return table.assign(**{COLUMN: 0.0}), given | {REWARD: [COLUMN]}


def with_table(recording: Recording, table: pd.DataFrame, given: Names) -> Recording:
    """Keep the table for `with_reward`, and each row's position in it."""
    is_blank = np.isnan(recording.fields["action",].values).all(-1)  # a final observation
    recording.fields[REWARD].values[is_blank] = np.nan
    fields = recording.fields | {POSITION: Field(np.arange(len(table)), [INDEX])}
    return replace(recording, fields=fields, table=_as_numbers(table.drop(columns=COLUMN), given))


def with_reward(
    recording: Recording, ends: Ends, reward: Callable[[pd.DataFrame], Any]
) -> Recording:
    """Call the function on the rows in episode order. A value that needs another episode is NaN."""
    fields = dict(recording.fields)
    table = recording.table.iloc[fields.pop(POSITION).values]
    values = _call(reward, table, recording.source)
    stops = np.flatnonzero(ends.last & ~np.append(ends.final[1:], False)) + 1
    for episode in starmap(slice, pairwise([0, *stops])):
        with suppress(InputError):  # it may work only on the whole log
            values[episode][np.isnan(_call(reward, table.iloc[episode], recording.source))] = np.nan
    fields[REWARD] = Field(cast(values[:, None], np.dtype(np.float32)), [COLUMN])
    return replace(recording, fields=fields)


def _as_numbers(table: pd.DataFrame, given: Names) -> pd.DataFrame:
    shown = table.copy()
    for name in table.columns[~table.columns.duplicated(keep=False)]:
        if not (table[name].dtype.kind in "mM" or table[name].isna().all()):
            with suppress(InputError):  # it stays text
                shown[name] = numbers(table, name)
    for name in (name for names in given.values() for name in names if "*" not in name):
        for found in find_columns(table, name):  # also as the user spells it
            shown[name] = shown[found]
    return shown


def _call(reward: Callable[[pd.DataFrame], Any], table: pd.DataFrame, source: str) -> np.ndarray:
    table = table.reset_index(drop=True).rename_axis(INDEX)
    try:
        result = reward(table.copy())
        is_labelled = isinstance(result, pd.Series) and result.index.name == INDEX
        if is_labelled and len(result) == len(table):
            result = result.reindex(table.index)  # the function may have sorted the rows
        values = np.array(result, np.float64)
    except Exception as error:
        raise InputError(
            f"The reward function failed on {source} with {type(error).__name__}: {error}. The "
            f"columns are {', '.join(map(repr, table.columns))}."
        ) from error
    if values.shape not in ((len(table),), (len(table), 1)):
        raise InputError(
            f"The reward function returned shape {list(values.shape)}, but {source} has "
            f"{len(table):,} rows. Return one number for each."
        )
    return values.reshape(-1)
