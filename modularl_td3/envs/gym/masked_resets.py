"""Resetting single rows of a vector environment, which Gymnasium's wrappers do not expect."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import NormalizeObservation


def allow_masked_resets(env: Any) -> VectorEnv:
    """Fix a NormalizeObservation in place, and replace a native vector env."""
    if isinstance(env, VectorWrapper):
        env.env = allow_masked_resets(env.env)
        if isinstance(env, NormalizeObservation):
            env.reset = partial(_reset_normalised, env)  # type: ignore[method-assign]
    elif type(env).__module__.startswith("gymnasium.envs.") and env.spec is not None:
        warnings.warn(
            f"{type(env).__name__} cannot reset single rows, so a SyncVectorEnv stands in for it.",
            stacklevel=1,
        )
        options = {**env.spec.kwargs, "num_envs": env.num_envs, "vectorization_mode": "sync"}
        env.close()
        return gym.make_vec(env.spec.id, **options)
    return env


@contextmanager
def other_rows_kept(env: VectorEnv, reset: np.ndarray) -> Iterator[None]:
    """A wrapper's reset clears what it keeps for every row. Put back that of the other rows."""
    kept = []
    while isinstance(env, VectorWrapper):
        kept += [(env, k, copy.copy(v)) for k, v in vars(env).items() if _has_rows(v, len(reset))]
        env = env.env
    yield
    for wrapper, name, before in kept:
        if _has_rows(now := getattr(wrapper, name), len(reset)):
            setattr(wrapper, name, now := copy.copy(now))
            for row in np.flatnonzero(~reset):
                now[row] = before[row]


def _has_rows(value: Any, count: int) -> bool:
    if isinstance(value, np.ndarray):
        return value.shape[:1] == (count,)
    return isinstance(value, list) and len(value) == count


def _reset_normalised(
    env: NormalizeObservation, *, seed: int | None = None, options: dict | None = None
) -> tuple[Any, dict]:
    """Freeze the statistics in a masked reset, which repeats the other rows' observations."""
    masked = "reset_mask" in (options or {})
    observations, info = env.env.reset(seed=seed, options=options)
    updating = env.update_running_mean
    env.update_running_mean = updating and not masked
    observations = env.observations(observations)
    env.update_running_mean = updating
    return observations, info
