"""The two parts of Gymnasium itself that cannot reset single rows of a vector environment."""

import warnings
from functools import partial
from typing import Any

import gymnasium as gym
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
