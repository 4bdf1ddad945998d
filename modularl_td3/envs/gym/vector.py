"""A Gymnasium vector environment, in any autoreset mode.

In SAME_STEP mode the final observations come from the step's info. In the other two modes an ended
row is reset through `options={"reset_mask": ...}`, so NEXT_STEP never takes its false extra step.
An env that declares no mode is taken for SAME_STEP, the only one in which a mistake shows.
"""

import copy
import warnings
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate
from gymnasium.wrappers import TransformObservation
from gymnasium.wrappers.vector import NormalizeObservation

from modularl_td3.envs.gym.adapter import GymnasiumAdapter, cannot_draw
from modularl_td3.envs.gym.single import GymnasiumEnvs
from modularl_td3.envs.info import FINAL_KEYS, columns_of, success_in
from modularl_td3.errors import InputError


def adapt_vector_env(env: VectorEnv, device: torch.device | str = "cpu") -> GymnasiumAdapter:
    env = _allow_masked_resets(env)
    if type(env) is SyncVectorEnv:  # only a loop: stepping its members is quicker, and savable
        return GymnasiumEnvs(env.envs, device)
    return GymnasiumVectorEnv(env, device)


class GymnasiumVectorEnv(GymnasiumAdapter):
    def __init__(self, env: VectorEnv, device: torch.device | str = "cpu") -> None:
        super().__init__(
            num_envs=env.num_envs,
            observation_space=env.single_observation_space,
            action_space=env.single_action_space,
            device=device,
        )
        self.vector_env = env
        inner = env.unwrapped
        # The attribute comes first: vector envs of one task may share their metadata dict.
        mode = getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._declares_mode = mode is not None
        self._same_step = mode is None or AutoresetMode(mode) == AutoresetMode.SAME_STEP
        if self._same_step and isinstance(inner, SyncVectorEnv):
            # It keeps a final observation by reference while it resets, which may overwrite it.
            inner.envs = [TransformObservation(one, copy.deepcopy, None) for one in inner.envs]
        self._obeys_masks = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        self._restarted: dict[int, Any] = {}  # first observations that SAME_STEP gave early
        self._pending_seed: int | None = None
        self.is_closed = False

    def step_arrays(self, actions: np.ndarray) -> bool:
        step = self.vector_env.step(self._in_space(actions))
        observations, self.rewards[:], self.terminations[:], self.truncations[:], info = step
        ended = self.terminations | self.truncations
        self._restarted.clear()
        for row, observation in enumerate(self._rows(observations)):
            if self._same_step and ended[row]:
                self._restarted[row] = observation
                observation = self._final(info, row)
            self._write(row, observation)
        columns = columns_of(info, ended) if info else {}
        self.info_means.add_columns(columns)
        self._successes[:] = success_in(columns)
        return bool(ended.any())

    def reset_arrays(self, rows: np.ndarray) -> None:
        rows = rows.copy()
        # A new seed must reach every row, so it waits for a reset of them all.
        if not (self._pending_seed is not None and rows.all()):
            for row in [row for row in self._restarted if rows[row]]:
                self._write(row, self._restarted.pop(row))
                rows[row] = False
        if rows.all():
            observations, _ = self.vector_env.reset(seed=self._pending_seed)
            self._pending_seed = None
            self._restarted.clear()
            for row, observation in enumerate(self._rows(observations)):
                self._write(row, observation)
        elif rows.any():
            self._reset_some(rows)

    def enable_frames(self) -> None:
        if self.vector_env.render_mode != "rgb_array":
            raise cannot_draw(self.vector_env)

    def close(self, *, raise_if_closed: bool = True) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.vector_env.close()

    def _final(self, info: Any, row: int) -> Any:
        for key in FINAL_KEYS:
            if isinstance(info, list):  # behind DictInfoToList
                final = info[row].get(key)
            else:
                final = _row_of(info[key], row) if key in info else None
            if final is not None:
                return final
        fault = "resets within the step" if self._declares_mode else "declares no autoreset mode"
        raise InputError(
            f"{type(self.vector_env.unwrapped).__name__} {fault} and reports no final observation, "
            "so an episode's last step could lead into the next. Return it as info['final_obs']. "
            "If the step does not reset, set metadata['autoreset_mode'] to AutoresetMode.NEXT_STEP "
            "or DISABLED."
        )

    def _reset_some(self, rows: np.ndarray) -> None:
        before = [array[~rows] for array in self.observations.values()]
        observations, _ = self.vector_env.reset(options={"reset_mask": rows.copy()})
        for row, observation in enumerate(self._rows(observations)):
            if rows[row] or not self._obeys_masks:
                self._write(row, observation)
        after = [array[~rows] for array in self.observations.values()]
        if not all(map(partial(np.array_equal, equal_nan=True), before, after)):
            raise InputError(
                f"{self.vector_env} changed every row when asked to reset only some, so episodes "
                "that end at different times cannot be told apart. Let its reset obey "
                "options['reset_mask'], use AutoresetMode.SAME_STEP, or return a single env."
            )

    def _rows(self, observations: Any) -> Any:
        return iterate(self.vector_env.observation_space, observations)

    def _render(self) -> Any:
        pictures: Any = self.vector_env.render()
        return pictures[0]

    def _set_seed(self, seed: int | None) -> None:
        self._pending_seed = seed


def _row_of(finals: Any, row: int) -> Any:
    """Gymnasium keeps an object for each row. Others batch them as they do observations."""
    if isinstance(finals, dict):
        return {name: _row_of(part, row) for name, part in finals.items()}
    return None if finals is None else finals[row]


def _allow_masked_resets(env: Any) -> VectorEnv:
    """Mend the two parts of Gymnasium itself that cannot reset single rows."""
    if isinstance(env, VectorWrapper):
        env.env = _allow_masked_resets(env.env)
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
