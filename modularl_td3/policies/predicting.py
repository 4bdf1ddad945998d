"""Policies that also act on NumPy observations, for a control loop or a Gymnasium script."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor

from modularl_td3.collectors.acting import hidden_keys, restarted, under_next
from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import Entry, dotted
from modularl_td3.policies.discrete import Offsets


class Policy(TensorDictModule):
    """A trained policy: a TensorDict module with `predict` and `reset`."""

    _architecture: Architecture  # the actor's alone
    _offsets: Offsets
    _starts: np.ndarray | None = None  # which episodes the next call starts; None is all
    _state: Mapping[NestedKey, Tensor] = {}  # a recurrent actor's

    def predict(self, observation: Any) -> Any:
        """Return the action for one observation as Gymnasium gives it, or for a batch of them.

        A policy with a history, a stack of frames or a recurrent state takes each call for the
        next step of the same episodes, until `reset`. A `Discrete` observation or action counts
        from the `start` that its space had in training.
        """
        arrays, batch = _arrays(observation, self._architecture.observations, self._offsets)
        starts = np.ones(batch, bool) if self._starts is None else self._starts
        if starts.shape != batch:
            raise InputError(
                f"this policy remembers episodes for a batch of shape {list(starts.shape)}, but "
                f"now gets one of {list(batch)}. Call reset() first."
            )
        inputs = {key: torch.from_numpy(values) for key, values in arrays.items()}
        inputs["is_init"] = torch.from_numpy(starts.reshape(-1, 1))
        weight = next(itertools.chain(self.parameters(), self.buffers()), inputs["is_init"])
        step = TensorDict(inputs, batch_size=[starts.size], device=weight.device)
        with torch.no_grad():
            step = self(step.update(restarted(dict(self._state), step["is_init"])))
        if (hidden := hidden_keys(self)) or "is_init" in self.in_keys:
            self._state = {key: step[under_next(key)] for key in hidden}
            self._starts = np.zeros(batch, bool)
        action = step["action"].cpu().numpy()
        if "action" in self._offsets:
            action = action + self._offsets["action"]
        return action.reshape((*batch, *action.shape[1:]))[()]

    def reset(self, done: Any = None) -> None:
        """Start new episodes at the next `predict`: all, or those of a batch that `done` flags."""
        if done is None:
            self._starts, self._state = None, {}
        elif self._starts is not None:
            flags = np.asarray(done)
            if flags.dtype != bool or flags.size != self._starts.size:
                raise InputError(
                    f"done is {done!r}, but must be one True or False for each of the "
                    f"{self._starts.size} episodes, such as terminated | truncated."
                )
            self._starts = np.asarray(self._starts | flags.reshape(self._starts.shape))


class WindowedPolicy(Policy, TensorDictSequential):
    """A `HistoryWindow`, then the network that reads it."""


def _arrays(
    observation: Any, entries: tuple[Entry, ...], offsets: Offsets
) -> tuple[dict[NestedKey, np.ndarray], tuple[int, ...]]:
    """Return each entry as `make_env` would, in one batch dimension, and the batch's shape."""
    given = {entry: _pick(observation, entry, alone=len(entries) == 1) for entry in entries}
    leading = [
        values.shape[: values.ndim - len(entry.shape)]
        for entry, values in given.items()
        if values.shape[values.ndim - len(entry.shape) :] == entry.shape
    ]
    batch = max(leading, key=len, default=())
    arrays = {entry.key: _convert(values, entry, batch, offsets) for entry, values in given.items()}
    return arrays, batch


def _pick(observation: Any, entry: Entry, *, alone: bool) -> np.ndarray:
    name = dotted(entry.key)
    path = (entry.key,) if isinstance(entry.key, str) else entry.key
    if isinstance(observation, Mapping):
        path = (name,) if name in observation else path
    elif path[0] == "observation" and len(path) > 1:  # a Tuple
        path = path[1:]
    elif alone:
        path = ()
    values = observation
    for part in path:
        if isinstance(values, Mapping) and part in values:
            values = values[part]
        elif isinstance(values, tuple) and part.isdigit() and int(part) < len(values):
            values = values[int(part)]
        else:
            raise InputError(
                f"the observation has no entry {name!r}, which the policy reads. Pass a dict as "
                "the environment returns it, and for a batch one dict of stacked arrays."
            )
    try:
        values = np.asarray(values)
    except (ValueError, TypeError):
        values = np.asarray(None)
    if values.dtype.kind not in "biuf":
        raise InputError(
            f"{name!r} is no array of numbers. Pass the observation alone, without the info that "
            "env.reset() returns with it."
        )
    return values


def _convert(
    values: np.ndarray, entry: Entry, batch: tuple[int, ...], offsets: Offsets
) -> np.ndarray:
    name = dotted(entry.key)
    if values.shape == batch and len(entry.shape) == 1:
        if entry.shape == (1,):  # a scalar
            values = values[..., None]
        elif values.dtype.kind in "iu":  # a Discrete
            one_hot = values[..., None] == offsets.get(name, 0) + np.arange(entry.shape[0])
            values = one_hot if one_hot.any(-1).all() else values
    if values.shape != (*batch, *entry.shape):
        raise InputError(
            f"{name!r} has shape {list(values.shape)}, but the policy takes {list(entry.shape)}, "
            "after any batch dimensions that all entries share."
        )
    with np.errstate(all="ignore"):
        converted = values.astype(entry.dtype, order="C")
    if converted.dtype.kind != "f" and (converted != values).any():
        raise InputError(
            f"{name!r} has values that {entry.dtype} cannot hold, the type that the policy was "
            "trained on. Pass them unscaled, as the environment returns them."
        )
    if not np.isfinite(converted).all():
        raise InputError(f"{name!r} has a NaN or infinite value. Check where it comes from.")
    return converted.reshape(-1, *entry.shape)


def with_predict(policy: TensorDictModule, architecture: Architecture, offsets: Offsets) -> Policy:
    """Change the module's class alone, so that its weights' names, keys and hooks stay."""
    policy.__class__ = WindowedPolicy if isinstance(policy, TensorDictSequential) else Policy
    policy._architecture, policy._offsets = architecture, offsets
    return policy


def architecture_of(policy: object) -> Architecture | None:
    return policy._architecture if isinstance(policy, Policy) else None


def take_over_episodes(policy: Policy, earlier: Policy) -> None:
    """Let `predict` go on where that of an earlier copy of the policy stands."""
    if earlier._starts is None:
        return
    policy._starts, policy._state = earlier._starts, earlier._state
    if isinstance(policy, WindowedPolicy):
        policy[0].load_state_dict(earlier[0].state_dict())
