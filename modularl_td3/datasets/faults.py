"""Finding the first bad number of a log, and naming it with its row."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from modularl_td3.datasets.recording import Field, Recording
from modularl_td3.errors import InputError

BLOCK_NUMBERS = 1 << 17  # a block's temporary arrays stay in the processor's cache
CORRECT_IT = "Correct the value, or remove its episode"


def blocks(values: np.ndarray) -> Iterator[slice]:
    rows = max(1, BLOCK_NUMBERS // max(1, values[:1].size))
    return (slice(start, start + rows) for start in range(0, len(values), rows))


def refuse_first(
    recording: Recording,
    field: Field,
    is_bad: Callable[[np.ndarray], np.ndarray],
    explain: Callable[[Any, int], str],
    *,
    skip: np.ndarray | None = None,
) -> None:
    """`is_bad` maps [rows, size] to flags, and `explain` a value and its index to a sentence."""
    values = field.values.reshape(len(field.values), -1)
    for block in blocks(values):
        bad = is_bad(values[block])
        if bad.any() and (skip is None or (bad := bad & ~skip[block, None]).any()):
            row, index = map(int, np.argwhere(bad)[0] + (block.start, 0))
            raise InputError(
                f"{recording.place(row)}: {field.label(index)} {explain(values[row, index], index)}"
            )


def require_finite(
    recording: Recording, field: Field, skip: np.ndarray | None = None, fix: str = CORRECT_IT
) -> None:
    def explain(value: float, _: int) -> str:
        fault = "is blank or NaN" if np.isnan(value) else "is infinite or too large for float32"
        return f"{fault}. {fix}."

    if field.values.dtype.kind != "f":
        return
    flat = field.values.reshape(-1)
    with np.errstate(all="ignore"):
        if np.isfinite(flat @ flat):  # the quickest pass over all of them
            return
    refuse_first(recording, field, lambda values: ~np.isfinite(values), explain, skip=skip)


def read_flags(recording: Recording, role: str, skip: np.ndarray | None) -> np.ndarray:
    """Return a role's flags, which are all false if the log has none."""
    if role not in recording:
        return np.zeros(len(recording), bool)
    values = recording.column(role)
    if values.dtype == bool:
        return values.copy()
    require_finite(recording, recording.fields[role,], skip)
    refuse_first(
        recording,
        recording.fields[role,],
        lambda flags: (flags != 0) & (flags != 1) & (flags == flags),
        lambda value, _: f"is {value:g}, but a flag is 0, 1, false or true. Check the column.",
    )
    return values == 1
