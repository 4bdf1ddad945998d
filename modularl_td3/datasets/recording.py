"""A file's numbers as they were read, and what the user calls each of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from modularl_td3.datasets.roles import SCALARS, Slot
from modularl_td3.errors import InputError


@dataclass(frozen=True)
class Field:
    """The values of one slot, [rows, ...]. It has one name, or one for each number in a row."""

    values: np.ndarray
    names: Sequence[str]

    def label(self, index: int = 0) -> str:
        """Name the number at a flat index into a row."""
        if len(self.names) > 1 or self.values[0].size == 1:
            return repr(self.names[index])
        return f"{self.names[0]!r}{list(map(int, np.unravel_index(index, self.values.shape[1:])))}"


@dataclass(frozen=True)
class Recording:
    """Every field of a log. `place` names the file and a row as the user would look it up."""

    source: str
    fields: dict[Slot, Field]
    place: Callable[[int], str]
    # What the format itself says:
    declared: dict[str, Any] = field(default_factory=dict)  # bounds, or the number of actions
    from_gymnasium: bool = False  # both flags mean terminal, and final observations are true
    any_order: bool = False  # a row need not follow from the one before it

    table: Any = None  # the DataFrame, if a function is to compute the rewards from it

    def __post_init__(self) -> None:
        reward = self.fields["reward",]
        for slot, each in self.fields.items():
            name = ", ".join(map(repr, each.names))
            if len(each.values) != len(reward.values):
                raise InputError(
                    f"{self.source} has {len(each.values):,} rows of {name} but "
                    f"{len(reward.values):,} of {reward.names[0]!r}. Give each one row a step."
                )
            if not each.values.size:
                raise InputError(f"{self.source} has no values in {name}. Check the log.")
            if slot[0] in SCALARS and each.values[0].size != 1:
                raise InputError(
                    f"{self.source} has {each.values[0].size} numbers a row in {name}, but the "
                    f"{slot[0]} is one number a step. Name one column."
                )

    def __len__(self) -> int:
        return len(self.fields["reward",].values)

    def __contains__(self, role: str) -> bool:
        return bool(self.entries(role))

    def entries(self, role: str) -> dict[Slot, Field]:
        """Return a role's fields by their keys in a Dict observation, which are () for others."""
        return {slot[1:]: each for slot, each in self.fields.items() if slot[0] == role}

    def column(self, role: str) -> np.ndarray:
        return self.fields[role,].values.reshape(-1)

    def reordered(self, order: np.ndarray) -> Self:
        """Move the rows over to a new recording, a field at a time to save memory."""
        fields, place = {}, self.place
        for slot in list(self.fields):
            each = self.fields.pop(slot)
            fields[slot] = Field(each.values.take(order, axis=0), each.names)
        return replace(self, fields=fields, place=lambda row: place(int(order[row])))


class Growing:
    """An array that is read in parts. It grows in place, where joining them would need it twice."""

    def __init__(self, expected_rows: int = 0) -> None:
        self._expected_rows, self._rows = expected_rows, 0

    def append(self, part: np.ndarray) -> None:
        if not self._rows:
            self._array = np.empty((self._expected_rows, *part.shape[1:]), part.dtype)
        start, self._rows = self._rows, self._rows + len(part)
        if self._rows > len(self._array):
            self._array.resize((self._rows + start // 8, *part.shape[1:]), refcheck=False)
        self._array[start : self._rows] = part

    def array(self) -> np.ndarray:
        """Call it only after the last `append`, which may move the array."""
        return self._array[: self._rows]


def counted_row(source: object, row: int) -> str:
    """Name a row of a file whose format gives it no number."""
    return f"{source}, row {row} (counting from 0)"


def stored_type(role: str, dtype: np.dtype) -> np.dtype:
    """Floats become float32 as in `make_env`, and an observation keeps any other type."""
    if role in ("action", "next_action", "reward") or (
        role.endswith("observation") and dtype.kind == "f"
    ):
        return np.dtype(np.float32)
    return dtype.newbyteorder("=")


def cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):  # it becomes infinite, and is named with its row
        return values.astype(dtype, order="C", copy=False)
