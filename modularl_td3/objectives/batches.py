"""Reading transitions without silent broadcasting or stand-ins for missing entries."""

from collections.abc import Sequence
from typing import Any

from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor

from modularl_td3.errors import InputError

STEPS = "steps_to_next_obs"


def require(batch: TensorDictBase, key: NestedKey) -> Any:
    value = batch.get(key, None)
    if value is None:
        raise InputError(f"The batch has no {unravel_key(key)!r}, which the loss reads. Store it.")
    return value


def next_state(batch: TensorDictBase, keys: Sequence[NestedKey]) -> TensorDictBase:
    """Return those of `keys` that describe the state, as they were after the step."""
    for key in keys:
        if key in batch:
            require(batch, ("next", key))
    return require(batch, "next").select(*keys, strict=False)


def outcome(batch: TensorDictBase, keys: Any, next_value: Tensor) -> TensorDictBase:
    """Return what a value estimator reads, with every entry shaped as `next_value` [..., K]."""
    reward, done, terminated = (("next", key) for key in (keys.reward, keys.done, keys.terminated))
    # As in TorchRL, one flag stands in for the other.
    sources = {
        reward: reward,
        done: done if done in batch else terminated,
        terminated: done if done in batch and terminated not in batch else terminated,
    }
    if STEPS in batch:
        sources[STEPS] = STEPS  # type: ignore[index, assignment]
    shaped = batch.copy()
    rows = next_value.shape[:-1]
    for key, source in sources.items():
        column = require(batch, source)
        if column.shape not in (rows, (*rows, 1)):
            raise InputError(
                f"{source!r} has shape {list(column.shape)}, but the critics' values need "
                f"{[*rows, 1]}. Store one number for each value."
            )
        column = column.bool() if key in (done, terminated) else column
        column = column.unsqueeze(-1) if column.shape == rows else column
        shaped.set(
            key, column if column.shape == next_value.shape else column.expand_as(next_value)
        )
    return shaped.set(("next", keys.state_action_value), next_value)
