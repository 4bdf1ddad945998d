"""The numeric scalars of a step's `info`: finding them in each layout, and their running means.

A nested one is named "outer/inner". NaN stands for a value that a row does not report.
"""

import copy
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modularl_td3.errors import InputError
from modularl_td3.suggestions import suggest

FINAL_KEYS = ("final_obs", "final_observation")  # in the info of an env that resets within a step
FINAL_INFO = "final_info"  # beside them: the step's info, whose place the reset's has taken
SUCCESS_KEYS = ("is_success", "success")
MOST_NAMES = 100
NUMBERS = (float, int)  # quicker than a union, which would be built at every step

Totals = dict[str, list[float]]  # a sum and a count


def scalars_of(info: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """Read one environment's info.

    >>> scalars_of({"x": np.float32(2), "arm": {"stuck": True}, "goal": np.ones(3), "mode": "a"})
    {'x': 2.0, 'arm/stuck': 1.0}
    """
    scalars = {}
    for key, value in info.items():
        if not isinstance(value, NUMBERS) and hasattr(value, "item"):  # an array of any library
            value = value.item() if getattr(value, "shape", None) in ((), (1,)) else None
        if isinstance(value, NUMBERS):
            scalars[f"{prefix}{key}"] = float(value)
        elif isinstance(value, Mapping) and key not in FINAL_KEYS:
            scalars |= scalars_of(value, f"{prefix}{key}/")
    return scalars


def columns_of(info: Any, ended: Any) -> dict[str, Any]:
    """Read a batch's info into an [N] array or tensor for each name. `ended` is [N] too."""
    columns = dict(_columns(info, len(ended), "", True))
    prefix = f"{FINAL_INFO}/"
    finals = {n.removeprefix(prefix): columns.pop(n) for n in list(columns) if n.startswith(prefix)}
    if not finals and not (isinstance(info, Mapping) and FINAL_INFO in info):
        return columns
    return {
        name: _where(ended, finals.get(name, math.nan), columns.get(name, math.nan))
        for name in columns | finals
    }


def success_in(scalars: Mapping[str, Any]) -> Any:
    """Return the entry that says whether the task is solved, or NaN."""
    return next((scalars[key] for key in SUCCESS_KEYS if key in scalars), math.nan)


def missing_info(name: str, present: Iterable[str]) -> InputError:
    names = list(present)
    return InputError(
        f"info_keys has {name!r}, but a step of the environment gave no such number, only {names}. "
        f"Return it in every step's info. {suggest(name, names)}"
    )


class InfoRecord(list[Mapping[str, Any]]):
    """The infos of consecutive steps: each of all rows, or of one row after the other."""

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def column(self, name: str, length: int) -> Tensor:
        """Return [env, time], for the first `length` steps."""
        for info in self:
            if name not in info:
                raise missing_info(name, info)
        values = [info[name] for info in self]
        is_tensor = isinstance(values[0], Tensor)
        steps = torch.stack(values) if is_tensor else torch.from_numpy(np.array(values))
        return steps.float().flatten()[: length * self.rows].reshape(length, self.rows).T


class InfoMeans:
    """Adds step by step, so that no mean depends on where a batch ended or a run stopped."""

    def __init__(self) -> None:
        self._totals: Totals = {}
        self._on_device: dict[tuple, Tensor] = {}  # [2, names], until a row is logged
        self._record: InfoRecord | None = None

    @contextmanager
    def recording(self, rows: int) -> Iterator[InfoRecord]:
        """Also keep each step's info while the block runs, unless `rows` is 0."""
        record = InfoRecord(rows)
        self._record = record if rows else None
        try:
            yield record
        finally:
            self._record = None

    def add(self, scalars: Mapping[str, float]) -> None:
        if self._record is not None:
            self._record.append(scalars)
        for name, value in scalars.items():
            if math.isfinite(value):
                self._add(name, value, 1)

    def add_columns(self, columns: Mapping[str, Any], *, of_a_step: bool = True) -> None:
        """Tensors are summed together, and where they are."""
        if of_a_step and self._record is not None:  # a simulator reuses its tensors
            self._record.append(copy.deepcopy(columns))
        by_device: dict[torch.device, dict[str, Tensor]] = {}
        for name, column in columns.items():
            if isinstance(column, Tensor):
                by_device.setdefault(column.device, {})[name] = column
            elif (finite := column[np.isfinite(column)]).size:
                self._add(name, float(finite.sum()), finite.size)
        for device, tensors in by_device.items():
            values = torch.stack([column.float() for column in tensors.values()])
            known = values.isfinite()
            totals = torch.stack([values.where(known, 0), known]).sum(-1, dtype=torch.float64)
            key = (device, *tensors)
            self._on_device[key] = self._on_device.get(key, 0) + totals

    def take(self) -> dict[str, float]:
        """Return the means since the last call, as "info/<name>"."""
        totals = self.state_dict()
        self._totals = {name: [0.0, 0] for name in totals}
        return {f"info/{name}": total / count for name, (total, count) in totals.items() if count}

    def state_dict(self) -> Totals:
        for (_, *names), totals in self._on_device.items():
            self.merge(dict(zip(names, totals.T.tolist(), strict=True)))
        self._on_device = {}
        return {name: list(totals) for name, totals in self._totals.items()}

    def load_state_dict(self, totals: Totals) -> None:
        self._totals, self._on_device = {}, {}
        self.merge(totals)

    def merge(self, totals: Totals) -> None:
        for name, (total, count) in totals.items():
            self._add(name, total, count)

    def _add(self, name: str, total: float, count: float) -> None:
        if (totals := self._totals.get(name)) is not None:
            totals[0] += total
            totals[1] += count
        elif len(self._totals) < MOST_NAMES:
            self._totals[name] = [total, count]
        else:
            warnings.warn(
                f"Only the first {MOST_NAMES} numbers of the environment's info are logged. "
                "Drop the others in a wrapper.",
                stacklevel=1,
            )


def _columns(value: Any, rows: int, name: str, reported: Any) -> Iterator[tuple[str, Any]]:
    is_array = isinstance(value, np.ndarray)
    if isinstance(value, Mapping):
        for key, part in value.items():
            is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in value
            if not is_mask and key not in FINAL_KEYS:
                mask = value.get(f"_{key}", reported)  # Gymnasium's, of the rows that report it
                yield from _columns(part, rows, f"{name}/{key}" if name else str(key), mask)
    elif isinstance(value, Tensor):
        if value.shape in ((), (1,), (rows,), (rows, 1)):
            column = value.detach().reshape(-1).expand(rows)
            yield name, column if reported is True else _where(reported, column, math.nan)
    elif isinstance(value, list) or (is_array and value.dtype == object):
        if np.shape(value)[:1] == (rows,) if is_array else len(value) == rows:
            found = [_scalars_of_row(one, name) for one in value]
            for inner in dict.fromkeys(inner for scalars in found for inner in scalars):
                yield inner, _where(reported, [s.get(inner, math.nan) for s in found], math.nan)
    elif is_array or isinstance(value, float | int | np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "biuf" and array.shape in ((), (rows,), (rows, 1)):
            array = np.broadcast_to(array.reshape(-1).astype(np.float64), rows)
            yield name, _where(reported, array, math.nan)


def _scalars_of_row(value: Any, name: str) -> dict[str, float]:
    return scalars_of({name: value} if name else value or {})


def _where(rows: Any, chosen: Any, others: Any) -> Any:
    tensors = [value for value in (chosen, others) if isinstance(value, Tensor)]
    if not tensors:
        return np.where(
            rows.numpy(force=True) if isinstance(rows, Tensor) else rows, chosen, others
        )
    rows, chosen, others = (
        value if isinstance(value, float) else torch.as_tensor(value, device=tensors[0].device)
        for value in (rows, chosen, others)
    )
    return torch.where(rows.reshape(-1), chosen, others)
