"""A log's actions against their bounds."""

from typing import Any

import numpy as np

from modularl_td3.datasets.faults import refuse_first
from modularl_td3.datasets.recording import Recording
from modularl_td3.errors import InputError


def action_bounds(recording: Recording, low: Any, high: Any) -> tuple[np.ndarray, ...]:
    """Return both bounds in an action's shape: those given, else those declared, else none."""
    shape = recording.fields["action",].values.shape[1:]
    given = {"action_low": low, "action_high": high}
    bounds = {
        name: _shaped(name, recording.declared[name] if value is None else value, shape)
        for name, value in given.items()
        if value is not None or name in recording.declared
    }
    if len(bounds) == 1:
        raise InputError(f"{next(iter(bounds))} is given alone. Give action_low and action_high.")
    if bounds and (bounds["action_low"] > bounds["action_high"]).any():
        raise InputError(f"action_low is {low}, which is above action_high, {high}. Swap them.")
    return tuple(bounds.values())


def _shaped(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    size = int(np.prod(shape))
    try:
        bound = np.asarray(value.cpu() if hasattr(value, "cpu") else value).astype(np.float32)
    except (TypeError, ValueError):
        bound = np.empty(0, np.float32)
    if bound.size not in (1, size) or not np.isfinite(bound).all():
        raise InputError(
            f"{name} is {value!r}, but the log's actions have shape {list(shape)}. "
            f"Give one finite number or {size}, or check which columns hold the action."
        )
    return np.resize(bound, shape)


def hold_within(recording: Recording, low: np.ndarray, high: np.ndarray, *, clip: bool) -> None:
    """Name the first action outside the bounds, or clip them all in place."""
    field = recording.fields["action",]
    if field.values.min() >= low.max() and field.values.max() <= high.min():
        return
    if clip:
        field.values.clip(low, high, out=field.values)
        return
    low, high = low.reshape(-1), high.reshape(-1)
    refuse_first(
        recording,
        field,
        lambda actions: (actions < low) | (actions > high),
        lambda value, index: (
            f"is {value!s}, outside the action's bounds of {low[index]!s} to {high[index]!s}. "
            "Check the bounds and the units, or set clip_actions to clip such actions."
        ),
    )


def require_indices(recording: Recording, num_actions: int) -> None:
    field = recording.fields["action",]
    if (size := field.values[0].size) != 1:
        raise InputError(
            f"{recording.source} has {size} numbers in an action, but a discrete action is one "
            "index. Name one column."
        )
    refuse_first(
        recording,
        field,
        lambda index: (index < 0) | (index >= num_actions) | (index % 1 > 0),
        lambda value, _: (
            f"is {value:g}, but must be a whole number from 0 to {num_actions - 1}. "
            "Count the actions from 0."
        ),
    )
