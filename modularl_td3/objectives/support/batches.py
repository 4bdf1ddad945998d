"""Reading transitions without silent broadcasting or stand-ins for missing entries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor, nn

from modularl_td3.columns import STEPS
from modularl_td3.errors import InputError
from modularl_td3.objectives.support.recurrence import recurrent_layers


@dataclass
class Keys:
    action: NestedKey = "action"
    state_action_value: NestedKey = "state_action_value"
    reward: NestedKey = "reward"
    done: NestedKey = "done"
    terminated: NestedKey = "terminated"
    priority: NestedKey = "td_error"
    priority_weight: NestedKey = "priority_weight"


def require(batch: TensorDictBase, key: NestedKey) -> Any:
    value = batch.get(key, None)
    if value is None:
        raise InputError(f"The batch has no {unravel_key(key)!r}, which the loss reads. Store it.")
    return value


def next_state(
    batch: TensorDictBase, keys: Sequence[NestedKey], networks: list[nn.Module]
) -> TensorDictBase:
    """Return those of `keys` that describe the state, as they were after the step."""
    # A sequence of next states starts wherever the batch's does.
    starts = "is_init" in keys and any(recurrent_layers(one.modules()) for one in networks)
    keys = [key for key in keys if not (starts and key == "is_init")]
    for key in keys:
        if batch.get(key, None) is not None:
            require(batch, ("next", key))
    state = require(batch, "next").select(*keys, strict=False)
    if starts:
        state["is_init"] = require(batch, "is_init") | batch.get(("next", "is_init"), False)
    return state


def joined(batch: TensorDictBase, after: TensorDictBase, keys: list[NestedKey]) -> TensorDictBase:
    """Return the batch's rows and then the next ones, for the `keys` that the batch has."""
    first = batch.select(*keys, strict=False)
    second = first.copy()
    for key, value in first.items(include_nested=True, leaves_only=True):
        # What follows a terminal state may be NaN, which statistics would spread to every row.
        later = require(after, key).to(value.dtype)
        second.set(key, later.where(later.isfinite(), value))
    return torch.cat([first, second])


def row_means(values: Tensor, losses: Tensor, start: int) -> Tensor:
    """Return one of `values` for each loss, after `start` dimensions: the mean, if it has K."""
    rows = values.shape[start:]
    if losses.ndim and rows[:-1] == losses.shape:
        return values.mean(-1)
    if start and rows != losses.shape:
        raise InputError(
            f"The losses have shape {list(losses.shape)}, but the values {list(values.shape)} call "
            f"for {list(rows)}. Sum over the critics, and over an action's dimensions."
        )
    return values


def flags(batch: TensorDictBase, keys: Any) -> tuple[NestedKey, NestedKey]:
    """Return the keys of "terminated" and "done". As in TorchRL, one stands in for the other."""
    after = require(batch, "next")
    present = [key for key in (keys.terminated, keys.done) if after.get(key, None) is not None]
    present = present or [keys.terminated]
    return ("next", present[0]), ("next", present[-1])


def is_one_for_each_flag(batch: TensorDictBase, keys: Any, values: Tensor) -> bool:
    """Whether `values` has one number for each step or agent, and not K of them."""
    shape = require(batch, flags(batch, keys)[0]).shape
    return values.ndim <= batch.ndim or shape in (values.shape, (*values.shape, 1))


def terminated(batch: TensorDictBase, keys: Any, like: Tensor) -> Tensor:
    return outcome(batch, keys, like)["next", keys.terminated]


def _steps_key(batch: TensorDictBase, reward: NestedKey) -> NestedKey | None:
    """Agents that end on their own have their counts of steps in the group of their reward."""
    own = (*reward[:-1], STEPS) if isinstance(reward, tuple) else STEPS
    return next((key for key in (own, STEPS) if batch.get(key, None) is not None), None)


def outcome(batch: TensorDictBase, keys: Any, next_value: Tensor) -> TensorDictBase:
    """Return what a value estimator reads, with every entry shaped as `next_value` [..., K]."""
    rows = next_value.shape[:-1]

    def column(key: NestedKey) -> Tensor:
        value = require(batch, key)
        if key == STEPS and value.shape == (*batch.shape, 1):  # one count for all agents
            value = value.reshape(*batch.shape, *[1] * (next_value.ndim - batch.ndim))
        elif value.shape == rows:
            value = value.unsqueeze(-1)
        elif value.shape not in ((*rows, 1), next_value.shape):
            raise InputError(
                f"{unravel_key(key)!r} has shape {list(value.shape)}, but the critics' values "
                f"need {[*rows, 1]}. Store one number for each value."
            )
        return value if value.shape == next_value.shape else value.expand_as(next_value)

    reward = column(("next", keys.reward))
    terminated, done = (column(key).bool() for key in flags(batch, keys))
    shaped = {
        keys.reward: reward,
        keys.terminated: terminated,
        keys.done: done,
        # Whatever an env reports after its end, NaN included, is worth nothing.
        keys.state_action_value: next_value.masked_fill(terminated, 0),
    }
    result = batch.copy()
    for key, value in shaped.items():
        result.set(("next", key), value)
    steps = _steps_key(batch, keys.reward)
    return result if steps is None else result.set(STEPS, column(steps))
