"""Collected steps as columns: their keys, shapes and order."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_leaf_nontensor
from torch import Tensor

from modularl_td3.columns import Columns, Key, flat
from modularl_td3.errors import InputError

REWARD = ("next", "reward")
DONE = ("next", "done")
TERMINATED = ("next", "terminated")
TRUNCATED = ("next", "truncated")


def columns_of(batch: TensorDictBase, keys: Iterable[Key] | None = None) -> Columns:
    """Return the given entries of a [..., time] batch, or all of them, as [env, time, ...]."""
    shape = batch.batch_size
    if not shape:
        raise InputError("The batch has batch_size [], but [env, time] or [time] is needed.")
    if keys is None:
        keys = batch.keys(include_nested=True, leaves_only=True, is_leaf=is_leaf_nontensor)
    columns = {key: entry(batch, key) for key in keys}
    if len(shape) == 2:
        return columns
    env_and_time = (math.prod(shape[:-1]), shape[-1])
    return {k: v.reshape(*env_and_time, *v.shape[len(shape) :]) for k, v in columns.items()}


def entry(batch: TensorDictBase, key: Key) -> Tensor:
    """Return a tensor of the batch, or say why there is none."""
    value = batch.get(key, None)
    if value is None:
        present = ", ".join(map(repr, batch.keys(include_nested=True, leaves_only=True)))
        raise InputError(f"The transitions have no {key!r}. Add it; they have {present}.")
    if not isinstance(value, Tensor):
        raise InputError(f"{key!r} is a {type(value).__name__}, not a tensor. Exclude that key.")
    return value


def extent(columns: Columns) -> tuple[int, int]:
    """Return the numbers of envs and of time steps."""
    num_envs, length = next(iter(columns.values())).shape[:2]
    return num_envs, length


def time_major(columns: Columns) -> Columns:
    """Turn [env, time, ...] into [row, ...] with the oldest step of every env first."""
    if columns and extent(columns)[0] == 1:  # half the calls, which are most of what storing costs
        return {key: value[0] for key, value in columns.items()}
    return {key: value.transpose(0, 1).flatten(0, 1) for key, value in columns.items()}


def join(held: Columns, new: Columns, *, restart: str) -> Columns:
    """Append new steps to held ones, in fresh memory because collectors reuse theirs."""
    if not held:
        return {key: value.detach().clone() for key, value in new.items()}
    require_alike(held, new, restart=restart)
    return {k: torch.cat([held[k].to(v.device), v.detach()], dim=1) for k, v in new.items()}


def require_alike(held: Columns, new: Columns, *, restart: str) -> None:
    """Refuse steps that cannot go on from the held ones."""
    if held.keys() != new.keys():
        changed = ", ".join(sorted(map(repr, held.keys() ^ new.keys())))
        raise InputError(f"Only some batches have {changed}. Give every batch the same keys.")
    if extent(held)[0] != extent(new)[0]:
        raise InputError(
            f"The batch has {extent(new)[0]} envs, but the one before had {extent(held)[0]}. "
            f"Call {restart} before changing the envs."
        )


def nest(columns: Columns) -> dict[str, Any]:
    """Turn columns into nested dicts with string keys, for a state dict."""
    return TensorDict(columns, batch_size=[]).to_dict()


def unnest(nested: dict[str, Any]) -> Columns:
    """Undo `nest`."""
    return flat(TensorDict(nested, batch_size=[]))


def cloned(columns: Columns) -> Columns:
    return {key: value.clone() for key, value in columns.items()}


def as_batch(columns: Columns) -> TensorDict:
    return TensorDict(columns, extent(columns), names=[None, "time"])


def end_episodes(steps: Columns) -> None:
    """Mark each env's last step as truncated, in place, unless it ends its episode already."""
    if TRUNCATED in steps:
        steps[TRUNCATED][:, -1] |= ~steps[DONE][:, -1]
    steps[DONE][:, -1] = True


class Holding:
    """The base of a transform that holds each env's newest steps back until the next batch."""

    def __init__(self) -> None:
        self.held: Columns = {}

    def after_held(self, steps: Columns) -> Columns:
        return join(self.held, steps, restart="flush()")

    def state_dict(self) -> dict[str, Any]:
        return {"held": nest(cloned(self.held))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.held = cloned(unnest(state["held"]))

    def release(self) -> TensorDictBase | None:
        """Return the held steps, and forget them."""
        held, self.held = self.held, {}
        return as_batch(held) if held else None
