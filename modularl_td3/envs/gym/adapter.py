"""What the adapters of single and of vector Gymnasium environments share: arrays to tensors."""

from abc import abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from modularl_td3.envs.base import BatchedEnv, Observation, Outcome
from modularl_td3.envs.casts import checked_leaf
from modularl_td3.envs.info import InfoMeans
from modularl_td3.errors import InputError
from modularl_td3.leaves import leaves

FLOAT32 = np.dtype(np.float32)


class GymnasiumAdapter(BatchedEnv):
    """Keeps the latest step in arrays of its own, which it only ever changes in place.

    `advance` and `restart` hand out copies of them; `DeviceCollector` reads them directly.
    The simulation runs on the CPU. On another device, tensors are copied there and back.
    """

    info_means: InfoMeans

    def __init__(
        self,
        *,
        num_envs: int,
        observation_space: gym.Space,
        action_space: gym.Space,
        device: torch.device | str,
    ) -> None:
        super().__init__(
            num_envs=num_envs,
            observation_space=observation_space,
            action_space=action_space,
            device=device,
        )
        self._action_space: Any = action_space
        self._action_shape = (num_envs, *(action_space.shape or ()))
        self._leaves = list(leaves(observation_space))
        self.observations = {
            leaf.key: np.zeros((num_envs, *leaf.shape), leaf.dtype) for leaf in self._leaves
        }
        self.rewards = np.zeros(num_envs, np.float32)
        self.terminations = np.zeros(num_envs, np.bool_)
        self.truncations = np.zeros(num_envs, np.bool_)
        self.info_means = InfoMeans()
        self._successes = np.full(num_envs, np.nan)

    @abstractmethod
    def step_arrays(self, actions: np.ndarray) -> bool:
        """Step every environment and fill the arrays. Return whether any episode ended."""

    @abstractmethod
    def reset_arrays(self, rows: np.ndarray) -> None:
        """Reset the rows where `rows` ([N], bool) is set, and write their observations."""

    def advance(self, action: Tensor) -> Outcome:
        self.step_arrays(action.numpy(force=True))
        signals = (self.rewards, self.terminations, self.truncations)
        return Outcome(self._observation(), *(self._copy(array[:, None]) for array in signals))

    def restart(self, mask: Tensor) -> Observation:
        self.reset_arrays(mask.numpy(force=True).flatten())
        return self._observation()

    def reported_successes(self) -> Tensor:
        return torch.tensor(self._successes)

    def frame(self) -> np.ndarray:
        """Draw environment 0 as an [H, W, 3] uint8 array."""
        try:
            picture = self._render()
        except gym.error.DependencyNotInstalled as error:
            raise InputError(
                f"the environment cannot draw itself ({error}). "
                "Install the 'video' extra: pip install '.[video]' in the project's folder."
            ) from error
        picture = np.asarray(picture)
        if picture.dtype.kind in "fb" and picture.max() <= 1:
            picture = 255.0 * picture
        if not (picture.min() >= 0 and picture.max() <= 255):
            raise InputError(
                f"the environment draws values from {picture.min():g} to {picture.max():g}. "
                "Return them from 0 to 255, or as floats from 0 to 1."
            )
        return picture.round().astype(np.uint8)

    @abstractmethod
    def enable_frames(self) -> None:
        """Make `frame` work, or say why it cannot."""

    @abstractmethod
    def _render(self) -> Any: ...

    def _in_space(self, actions: np.ndarray) -> np.ndarray:
        """Copy the actions, so that an environment which edits them leaves the stored ones be."""
        space = self._action_space
        given = actions.reshape(self._action_shape)
        actions = given.astype(space.dtype)
        if space.dtype == FLOAT32:
            return actions
        if isinstance(space, Discrete):
            if given.dtype.kind == "f" and (actions != given).any():
                raise InputError(f"the actions are {given}, but {space} takes whole numbers.")
            return actions + space.start
        return actions.clip(space.low, space.high)  # a bound of 0.1 lies further out in float32

    def _write(self, row: int, observation: Any) -> None:
        for leaf in self._leaves:
            self.observations[leaf.key][row] = checked_leaf(leaf, observation)

    def _observation(self) -> Observation:
        return {key: self._copy(array) for key, array in self.observations.items()}

    def _copy(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.copy()).to(self.device)


def cannot_draw(env: object) -> InputError:
    return InputError(
        f"{env} does not draw pictures. Build it with render_mode='rgb_array' to record a video."
    )


def returned(values: Any, count: int) -> Any:
    """Pass on what `reset` or `step` gave, if it is `count` values."""
    if not isinstance(values, tuple | list) or len(values) != count:
        raise InputError(
            "the environment does not follow Gymnasium's API. Return (observation, info) from "
            "reset, and (observation, reward, terminated, truncated, info) from step."
        )
    return values
