"""Refusing transitions that do not fit a replay buffer."""

import warnings
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from modularl_td3.columns import STEPS, Columns, Key
from modularl_td3.errors import InputError
from modularl_td3.replay.steps import entry


def require_same_values(key: Key, value: Tensor, dtype: torch.dtype) -> None:
    """Refuse values that a buffer of this dtype would change. Mere rounding gets a warning."""
    stored = value.to(dtype)
    changed = ((stored != value) | (stored.to(value.dtype) != value)) & (value == value)
    if not dtype.is_floating_point:
        changed |= value != value
    if not (at := _first(changed)):
        return
    fault = f"{key!r} is {value.dtype}, but the buffer holds {dtype}, as its first rows did"
    fix = "Give every batch the same dtypes, such as 0.0 for 0."
    are_floats = dtype.is_floating_point and value.is_floating_point()
    if not (are_floats and stored[changed].isfinite().all()):
        raise InputError(f"{fault}, so {value[at].item()} would become {stored[at].item()}. {fix}")
    warnings.warn(f"{fault}, so its values are rounded. {fix}", stacklevel=1)


def checked_rows(
    transitions: TensorDictBase, example: Columns, bounds: tuple[Any, Any] | None
) -> Columns:
    """Return a user's one-step transitions as [row, ...] columns shaped like `example`."""
    if not isinstance(transitions, TensorDictBase):
        raise InputError(
            f"The transitions are a {type(transitions).__name__}. "
            "Pass TensorDict(transitions, batch_size=[number of transitions])."
        )
    if not transitions.batch_size:
        raise InputError("The transitions have batch_size []. Set it to their number.")
    if STEPS in transitions and (transitions[STEPS] != 1).any():
        raise InputError(f"{STEPS!r} is not 1 everywhere. Pass one-step transitions.")

    rows = {key: _checked_column(transitions, key, like) for key, like in example.items()}
    if bounds is not None:
        _require_within(rows["action"], bounds)
    return rows


def _checked_column(transitions: TensorDictBase, key: Key, like: Tensor) -> Tensor:
    value = entry(transitions, key)
    shape = value.shape[transitions.ndim :]
    if shape != like.shape and not (shape == () and like.shape == (1,)):
        raise InputError(
            f"{key!r} has shape {list(shape)} per transition, but the environment's is "
            f"{list(like.shape)}. Use transitions of this environment."
        )
    if value.dtype != like.dtype:
        raise InputError(
            f"{key!r} has dtype {value.dtype}, but the environment's is {like.dtype}. "
            f"Convert it with .to({like.dtype})."
        )
    value = value.reshape(transitions.batch_size.numel(), *like.shape)
    if at := _first(~value.isfinite()):
        raise InputError(
            f"{key!r} is {value[at].item()} in transition {at[0]}. Remove that transition."
        )
    return value


def _require_within(action: Tensor, bounds: tuple[Any, Any]) -> None:
    low, high = (torch.as_tensor(bound).to(action).expand_as(action) for bound in bounds)
    if at := _first((action < low) | (action > high)):
        raise InputError(
            f"'action' is {action[at]:g} in transition {at[0]}, outside its bounds "
            f"[{low[at]:g}, {high[at]:g}]. Give actions in the environment's units."
        )


def _first(mask: Tensor) -> tuple[int, ...]:
    """Return the position of the first true element, or () if there is none."""
    return tuple(mask.nonzero()[:1].flatten().tolist())
