"""Reading transitions without silent broadcasting or stand-ins for missing entries."""

from collections.abc import Sequence
from typing import Any

from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor

from modularl_td3.columns import STEPS
from modularl_td3.errors import InputError


def require(batch: TensorDictBase, key: NestedKey) -> Any:
    value = batch.get(key, None)
    if value is None:
        raise InputError(f"The batch has no {unravel_key(key)!r}, which the loss reads. Store it.")
    return value


def next_state(batch: TensorDictBase, keys: Sequence[NestedKey]) -> TensorDictBase:
    """Return those of `keys` that describe the state, as they were after the step."""
    for key in keys:
        if batch.get(key, None) is not None:
            require(batch, ("next", key))
    return require(batch, "next").select(*keys, strict=False)


def _steps_key(batch: TensorDictBase, reward: NestedKey) -> NestedKey | None:
    """Agents that end on their own have their counts of steps in the group of their reward."""
    own = (*reward[:-1], STEPS) if isinstance(reward, tuple) else STEPS
    return next((key for key in (own, STEPS) if batch.get(key, None) is not None), None)


def outcome(batch: TensorDictBase, keys: Any, next_value: Tensor) -> TensorDictBase:
    """Return what a value estimator reads, with every entry shaped as `next_value` [..., K]."""
    after, rows = require(batch, "next"), next_value.shape[:-1]

    def column(key: NestedKey) -> Tensor:
        value = require(batch, key)
        if key == STEPS and value.shape == (*batch.shape, 1):  # one count for all agents
            value = value.reshape(*batch.shape, *[1] * (next_value.ndim - batch.ndim))
        elif value.shape == rows:
            value = value.unsqueeze(-1)
        elif value.shape != (*rows, 1):
            raise InputError(
                f"{unravel_key(key)!r} has shape {list(value.shape)}, but the critics' values "
                f"need {[*rows, 1]}. Store one number for each value."
            )
        return value if value.shape == next_value.shape else value.expand_as(next_value)

    # As in TorchRL, one flag stands in for the other.
    has_done, has_terminated = (
        after.get(k, None) is not None for k in (keys.done, keys.terminated)
    )
    reward = column(("next", keys.reward))
    terminated = column(("next", keys.terminated if has_terminated or not has_done else keys.done))
    terminated = terminated.bool()
    shaped = {
        keys.reward: reward,
        keys.terminated: terminated,
        keys.done: column(("next", keys.done)).bool() if has_done else terminated,
        # Whatever an env reports after its end, NaN included, is worth nothing.
        keys.state_action_value: next_value.masked_fill(terminated, 0),
    }
    result = batch.copy()
    for key, value in shaped.items():
        result.set(("next", key), value)
    steps = _steps_key(batch, keys.reward)
    return result if steps is None else result.set(STEPS, column(steps))
