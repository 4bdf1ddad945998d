"""A reward that the user computes from a table's other columns."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from modularl_td3.datasets.roles import USUAL_NAMES, Names
from modularl_td3.errors import InputError
from modularl_td3.storage.tables import find_columns, numbers

COLUMN = "the reward function's value"


def with_reward(
    table: pd.DataFrame, given: Names, reward: Callable[[pd.DataFrame], Any]
) -> tuple[pd.DataFrame, Names]:
    """Return the table with one more column, and the names with that as the reward."""
    if ("reward",) in given:
        raise InputError("The reward is given as a function and in columns too. Drop one of them.")
    shown, source = table.reset_index(drop=True), table.attrs["path"]
    for name in table.columns[~table.columns.duplicated(keep=False)]:
        if not (table[name].dtype.kind in "mM" or table[name].isna().all()):
            with suppress(InputError):  # it stays text
                shown[name] = numbers(table, name)
    for name in (name for names in given.values() for name in names if "*" not in name):
        for found in find_columns(table, name):  # also as the user spells it
            shown[name] = shown[found]
    try:
        result = reward(shown.copy())
        if isinstance(result, pd.Series) and len(result) == len(shown):
            result = result.reindex(shown.index)  # the function may have sorted the rows
        values = np.asarray(result, np.float64)
    except Exception as error:
        _name_bad_cells(table, given)
        raise InputError(
            f"The reward function failed on {source} with {type(error).__name__}: {error}. The "
            f"columns are {', '.join(map(repr, table.columns))}."
        ) from error
    if values.shape not in ((len(table),), (len(table), 1)):
        raise InputError(
            f"The reward function returned shape {list(values.shape)}, but {source} has "
            f"{len(table):,} rows. Return one number for each."
        )
    names = given.get(("action",), USUAL_NAMES["action"])
    actions = [found for name in names for found in find_columns(table, name)]
    is_final = table[actions].isna().all(axis=1).to_numpy()  # it holds only an observation
    extended = table.assign(**{COLUMN: np.where(is_final, np.nan, values.reshape(-1))})
    return extended, given | {("reward",): [COLUMN]}


def _name_bad_cells(table: pd.DataFrame, given: Names) -> None:
    for slot, names in given.items():
        for name in names if slot[0] in ("observation", "action") else ():
            for found in find_columns(table, name):
                if isinstance(table[found].iloc[0], str):
                    numbers(table, found)
