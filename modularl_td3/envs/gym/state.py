"""Saving and loading Gymnasium's own classic-control and MuJoCo environments, bit for bit."""

import json
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import wrappers

from modularl_td3.envs.base import Snapshot
from modularl_td3.envs.no_velocity import HideVelocity
from modularl_td3.errors import InputError
from modularl_td3.internals.gymnasium import elapsed_steps, set_elapsed_steps

CLASSIC = "gymnasium.envs.classic_control."
MUJOCO = "gymnasium.envs.mujoco."

# Apart from TimeLimit's counter, these hold nothing that affects a transition.
KNOWN_WRAPPERS = (
    HideVelocity,
    wrappers.ClipAction,
    wrappers.ClipReward,
    wrappers.DtypeObservation,
    wrappers.FlattenObservation,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RescaleAction,
    wrappers.RescaleObservation,
    wrappers.TimeLimit,
)

# Ant, Humanoid and others read body positions before they step. Those date from the middle of the
# previous step, so they cannot be computed from the saved state.
STALE_FIELDS = ("xpos", "xipos")


def is_known(env: gym.Env) -> bool:
    """Whether `save` covers all of the state. A subclass may add some, so types must be exact."""
    return (
        type(env.unwrapped).__module__.startswith((CLASSIC, MUJOCO))
        and all(type(wrapper) in KNOWN_WRAPPERS for wrapper in _wrappers(env))
        and isinstance(env.unwrapped.np_random.bit_generator, np.random.PCG64)
    )


def save(env: gym.Env) -> Snapshot:
    task: Any = env.unwrapped
    return {
        "task": type(task).__name__,
        "random": json.dumps(task.np_random.bit_generator.state),  # holds 128-bit integers
        "elapsed": [elapsed_steps(limit) for limit in _time_limits(env)],
        **(_save_mujoco(task) if _is_mujoco(task) else _save_classic(task)),
    }


def load(env: gym.Env, saved: Snapshot) -> None:
    task: Any = env.unwrapped
    if saved["task"] != type(task).__name__:
        raise InputError(
            f"the snapshot is of a {saved['task']}, not a {type(task).__name__}. "
            "Restore it into the task that it was taken from."
        )
    env.reset()  # the wrappers refuse to step an environment that was never reset
    task.np_random.bit_generator.state = json.loads(saved["random"])
    for limit, elapsed in zip(_time_limits(env), saved["elapsed"], strict=True):
        set_elapsed_steps(limit, elapsed)
    (_load_mujoco if _is_mujoco(task) else _load_classic)(task, saved)


def _save_classic(task: Any) -> Snapshot:
    state = getattr(task, "state", None)  # absent before the first reset
    return {"state": None if state is None else torch.tensor(np.asarray(state))}


def _load_classic(task: Any, saved: Snapshot) -> None:
    if saved["state"] is not None:
        task.state = saved["state"].numpy(force=True).copy()


def _save_mujoco(task: Any) -> Snapshot:
    import mujoco

    parts = mujoco.mjtState.mjSTATE_INTEGRATION
    state = np.empty(mujoco.mj_stateSize(task.model, parts))
    mujoco.mj_getState(task.model, task.data, state, parts)
    stale = {name: torch.tensor(getattr(task.data, name)) for name in STALE_FIELDS}
    return {"state": torch.tensor(state), **stale}


def _load_mujoco(task: Any, saved: Snapshot) -> None:
    import mujoco

    state = saved["state"].numpy(force=True)
    mujoco.mj_setState(task.model, task.data, state, mujoco.mjtState.mjSTATE_INTEGRATION)
    for name in STALE_FIELDS:
        getattr(task.data, name)[:] = saved[name].numpy(force=True)


def _is_mujoco(task: gym.Env) -> bool:
    return type(task).__module__.startswith(MUJOCO)


def _wrappers(env: gym.Env) -> list[gym.Wrapper]:
    return [env, *_wrappers(env.env)] if isinstance(env, gym.Wrapper) else []


def _time_limits(env: gym.Env) -> list[wrappers.TimeLimit]:
    return [wrapper for wrapper in _wrappers(env) if isinstance(wrapper, wrappers.TimeLimit)]
