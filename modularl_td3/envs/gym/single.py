"""A list of plain Gymnasium environments, stepped one after the other."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from modularl_td3.envs.base import Observation, Outcome, Snapshot
from modularl_td3.envs.gym import state
from modularl_td3.envs.gym.adapter import GymnasiumAdapter, cannot_draw
from modularl_td3.errors import InputError


class GymnasiumEnvs(GymnasiumAdapter):
    """Steps the environments directly: Gymnasium's vector env would add its own cost per step."""

    def __init__(self, envs: Sequence[gym.Env], device: torch.device | str = "cpu") -> None:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise InputError(
                "the env function returned the same environment twice. Build a new one per call."
            )
        super().__init__(
            num_envs=len(envs),
            observation_space=envs[0].observation_space,
            action_space=envs[0].action_space,
            device=device,
        )
        self.envs = list(envs)
        self._pending_seeds: dict[int, int] = {}  # Gymnasium takes a seed only with a reset
        self.is_closed = False

    def advance(self, action: Tensor) -> Outcome:
        actions = self._actions(action)
        reward = np.empty((self.num_envs, 1), np.float32)
        terminated = np.empty((self.num_envs, 1), np.bool_)
        truncated = np.empty((self.num_envs, 1), np.bool_)
        for row, env in enumerate(self.envs):
            observation, reward[row], terminated[row], truncated[row], _ = env.step(actions[row])
            self._write(row, observation)
        return Outcome(self._observation(), *map(self._tensor, (reward, terminated, truncated)))

    def restart(self, mask: Tensor) -> Observation:
        for row, (chosen,) in enumerate(mask.tolist()):
            if chosen:
                observation, _ = self.envs[row].reset(seed=self._pending_seeds.pop(row, None))
                self._write(row, observation)
        return self._observation()

    def snapshot(self) -> Snapshot | None:
        if not all(map(state.is_known, self.envs)):
            return None
        return {
            str(row): {
                "simulator": state.save(env),
                "pending_seed": self._pending_seeds.get(row),
                "observation": {
                    str(index): torch.tensor(array[row])
                    for index, (_, array) in enumerate(self._current)
                },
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
            for index, (_, array) in enumerate(self._current):
                array[row] = saved["observation"][str(index)].numpy(force=True)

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

    def _render(self) -> Any:
        return self.envs[0].render()

    def _set_seed(self, seed: int | None) -> None:
        # seed + row, as in Gymnasium's vector envs
        rows = range(self.num_envs)
        self._pending_seeds = {} if seed is None else {row: seed + row for row in rows}
