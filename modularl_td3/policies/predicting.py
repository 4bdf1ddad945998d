"""Policies that also act on NumPy observations, for a control loop or a Gymnasium script."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tensordict import NestedKey
from tensordict.nn import TensorDictModule, TensorDictSequential

from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import Entry, dotted
from modularl_td3.policies.discrete import Offsets
from modularl_td3.policies.episodes import Episodes

FEW_CALLS = 100  # which do not repay compiling


class Policy(TensorDictModule):
    """A trained policy: a TensorDict module with `predict` and `reset`."""

    _architecture: Architecture  # the actor's alone
    _offsets: Offsets
    _episodes: Episodes | None = None  # of `predict`
    _compiles = True

    def predict(self, observation: Any) -> Any:
        """Return the action for one observation as Gymnasium gives it, or for a batch of them.

        A policy with a history, a stack of frames or a recurrent state takes each call for the
        next step of the same episodes, until `reset`. A `Discrete` observation or action counts
        from the `start` that its space had in training.

        The first call for one observation compiles the policy, so make it before a control loop.
        """
        episodes = self._episodes
        if episodes is None or not episodes.takes(observation):
            arrays, batch = _arrays(observation, self._architecture.observations, self._offsets)
            if episodes is None or episodes.batch != batch:
                if episodes is not None and not episodes.starts.all():
                    raise InputError(
                        f"this policy remembers episodes for a batch of shape "
                        f"{list(episodes.batch)}, but now gets one of {list(batch)}. "
                        "Call reset() first."
                    )
                episodes = self._episodes = Episodes(self, arrays, batch, compile=self._compiles)
            episodes.take(arrays)
        action = episodes.act()
        return action + self._offsets["action"] if "action" in self._offsets else action

    def reset(self, done: Any = None) -> None:
        """Start new episodes at the next `predict`: all, or those of a batch that `done` flags."""
        if self._episodes is None or not self._episodes.remembers:
            return
        starts = self._episodes.starts
        flags = np.ones_like(starts) if done is None else np.asarray(done)
        if flags.dtype != bool or flags.size != starts.size:
            raise InputError(
                f"done is {done!r}, but must be one True or False for each of the "
                f"{starts.size} episodes, such as terminated | truncated."
            )
        starts |= flags.reshape(starts.shape)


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


def take_over_episodes(policy: Policy, earlier: Policy | None, *, compile: bool) -> None:
    """Let `predict` go on where that of an earlier copy of the policy stands."""
    episodes = None if earlier is None else earlier._episodes
    # A caller who takes a new copy for each step would compile each.
    policy._compiles = compile and (episodes is None or episodes.calls > FEW_CALLS)
    if earlier is not None and episodes is not None and episodes.remembers:
        policy._episodes = episodes.continued_by(policy)
        if isinstance(policy, WindowedPolicy):
            policy[0].load_state_dict(earlier[0].state_dict())
