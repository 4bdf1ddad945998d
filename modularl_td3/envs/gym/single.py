"""A list of plain Gymnasium environments, stepped one after the other."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from modularl_td3.envs.base import Snapshot
from modularl_td3.envs.casts import FLAG_TYPES, NUMBER_TYPES, checked_signal
from modularl_td3.envs.gym import state
from modularl_td3.envs.gym.adapter import GymnasiumAdapter, cannot_draw, returned
from modularl_td3.envs.info import scalars_of, success_in
from modularl_td3.errors import InputError


class GymnasiumEnvs(GymnasiumAdapter):
    """Steps the environments directly: Gymnasium's vector env would add its own cost per step."""

    def __init__(self, envs: Sequence[gym.Env], device: torch.device | str = "cpu") -> None:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise InputError(
                "the env function returned the same environment twice. Build a new one per call."
            )
        if others := [env for env in envs[1:] if env.action_space != envs[0].action_space]:
            raise InputError(
                f"one environment's actions are {envs[0].action_space}, and another's "
                f"{others[0].action_space}. Give them all the same space."
            )
        super().__init__(
            num_envs=len(envs),
            observation_space=envs[0].observation_space,
            action_space=envs[0].action_space,
            device=device,
        )
        self.envs = list(envs)
        self._pending_seeds: dict[int, int] = {}  # Gymnasium takes a seed only with a reset
        self.applied_key: str | None = None
        self.applied = np.zeros(self._action_shape, np.float32)
        self.is_closed = False

    def record_applied_actions(self, key: str) -> None:
        """From now on, `applied` has the action that each step's info gives under `key`."""
        self.applied_key = key

    def controlled(self, controller: Callable[[Any], Any]) -> np.ndarray:
        """Return what a function of Gymnasium's observation does in each env, within the bounds."""
        actions, space = np.zeros_like(self.applied), self._action_space
        for row, env in enumerate(self.envs):
            arrays = (array[row] for array in self.observations.values())
            action = controller(_assembled(env.observation_space, arrays))
            actions[row] = self._as_action(action, "The controller's action").clip(
                space.low, space.high
            )
        return actions

    def step_arrays(self, actions: np.ndarray) -> bool:
        actions = self._in_space(actions)
        ended = False
        for row, env in enumerate(self.envs):
            observation, reward, terminated, truncated, info = returned(env.step(actions[row]), 5)
            if not isinstance(reward, NUMBER_TYPES):
                (reward,) = checked_signal("reward", reward, 1)
            if not (type(terminated) in FLAG_TYPES and type(truncated) in FLAG_TYPES):
                (terminated,) = checked_signal("terminated", terminated, 1)
                (truncated,) = checked_signal("truncated", truncated, 1)
            self.rewards[row] = reward
            self.terminations[row], self.truncations[row] = terminated, truncated
            self._write(row, observation)
            if self.applied_key is not None:
                self.applied[row] = self._applied(info)
            scalars = scalars_of(info) if info and isinstance(info, Mapping) else {}
            self.info_means.add(scalars)
            if terminated or truncated:
                ended, self._successes[row] = True, success_in(scalars)
        return ended

    def reset_arrays(self, rows: np.ndarray) -> None:
        for row in rows.nonzero()[0].tolist():
            seed = self._pending_seeds.pop(row, None)
            observation, _ = returned(self.envs[row].reset(seed=seed), 2)
            self._write(row, observation)

    def snapshot(self) -> Snapshot | None:
        if not all(map(state.is_known, self.envs)):
            return None
        return {
            str(row): {
                "simulator": state.save(env),
                "pending_seed": self._pending_seeds.get(row),
                "observation": [torch.tensor(array[row]) for array in self.observations.values()],
            }
            for row, env in enumerate(self.envs)
        }

    def restore(self, snapshot: Snapshot) -> None:
        if not all(map(state.is_known, self.envs)):
            raise InputError(f"the state of {self.envs[0]} cannot be restored. Reset it instead.")
        if snapshot.keys() != {str(row) for row in range(self.num_envs)}:
            raise InputError(
                f"the snapshot is not one of {self.num_envs} Gymnasium environments. "
                "Restore it with the backend and num_envs that it was taken with."
            )
        self._pending_seeds.clear()
        for row, env in enumerate(self.envs):
            saved = snapshot[str(row)]
            state.load(env, saved["simulator"])
            if saved["pending_seed"] is not None:
                self._pending_seeds[row] = saved["pending_seed"]
            for array, value in zip(self.observations.values(), saved["observation"], strict=True):
                array[row] = value.numpy(force=True)

    def enable_frames(self) -> None:
        env = self.envs[0]
        if env.render_mode is None and "rgb_array" in env.metadata.get("render_modes", ()):
            env.unwrapped.render_mode = "rgb_array"
        if env.render_mode != "rgb_array":
            raise cannot_draw(env)

    def close(self, *, raise_if_closed: bool = True) -> None:
        if not self.is_closed:
            self.is_closed = True
            for env in self.envs:
                env.close()

    def _applied(self, info: Any) -> np.ndarray:
        key, space = self.applied_key, self._action_space
        if key not in (info or ()):
            raise InputError(
                f"applied_action is {key!r}, but a step's info has only {list(info or ())}. "
                "Return it in every step's info."
            )
        action = self._as_action(info[key], f"info[{key!r}]")
        if (
            abs(action - action.clip(space.low, space.high)) > 1e-5 * (space.high - space.low)
        ).any():
            raise InputError(
                f"info[{key!r}] is {action}, which is outside {space}. Give it in the actions' "
                "units, and let the space hold all that the plant can get."
            )
        return action

    def _as_action(self, value: Any, name: str) -> np.ndarray:
        shape = self._action_shape[1:]
        with suppress(ValueError, TypeError):
            if np.isfinite(action := np.asarray(value, np.float32).reshape(shape)).all():
                return action
        raise InputError(f"{name} is {value!r}, but must be finite numbers of shape {list(shape)}.")

    def _render(self) -> Any:
        return self.envs[0].render()

    def _set_seed(self, seed: int | None) -> None:
        # seed + row, as in Gymnasium's vector envs
        rows = range(self.num_envs)
        self._pending_seeds = {} if seed is None else {row: seed + row for row in rows}


def _assembled(space: Any, arrays: Iterator[np.ndarray]) -> Any:
    """Turn one env's arrays back into the observation that they came from."""
    if isinstance(space, gym.spaces.Dict):
        return {name: _assembled(part, arrays) for name, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_assembled(part, arrays) for part in space)
    if isinstance(space, gym.spaces.Discrete):
        return space.start + next(arrays).argmax()
    return next(arrays).astype(space.dtype).reshape(space.shape)
