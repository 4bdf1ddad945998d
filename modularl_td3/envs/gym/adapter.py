"""What the adapters of single and of vector Gymnasium environments share: arrays to tensors."""

from abc import abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from modularl_td3.envs.base import BatchedEnv, Observation
from modularl_td3.envs.spaces import leaves
from modularl_td3.errors import InputError


class GymnasiumAdapter(BatchedEnv):
    """Copies observations into arrays of its own, since an environment may reuse those it returns.

    The simulation runs on the CPU. On another device, tensors are copied there and back.
    """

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
        self._current = [
            (leaf, np.zeros((num_envs, *leaf.shape), leaf.dtype))
            for leaf in leaves(observation_space)
        ]

    def frame(self) -> np.ndarray:
        """Draw environment 0 as an [H, W, 3] uint8 array."""
        try:
            picture = self._render()
        except gym.error.DependencyNotInstalled as error:
            raise InputError(
                f"the environment cannot draw itself ({error}). "
                "Install the 'video' extra: pip install '.[video]' in the project's folder."
            ) from error
        return np.array(picture, dtype=np.uint8)

    @abstractmethod
    def enable_frames(self) -> None:
        """Make `frame` work, or say why it cannot."""

    @abstractmethod
    def _render(self) -> Any: ...

    def _actions(self, action: Tensor) -> np.ndarray:
        """Copy the actions, so that an environment which edits them leaves the stored ones be."""
        space = self._action_space
        actions = action.numpy(force=True).astype(space.dtype).reshape(self.num_envs, *space.shape)
        if isinstance(space, Discrete):
            return actions + space.start
        if space.dtype != np.float32:  # a bound such as 0.1 lies further out in float32
            return actions.clip(space.low, space.high)
        return actions

    def _write(self, row: int, observation: Any) -> None:
        for leaf, array in self._current:
            value = leaf.pick(observation)
            if np.shape(value) != leaf.space.shape:
                raise InputError(
                    f"the environment returned {leaf.key!r} with shape {np.shape(value)}, but its "
                    f"observation_space says {leaf.space.shape}. Make the two agree."
                )
            if isinstance(leaf.space, Discrete):
                value = np.arange(leaf.space.n) == value - leaf.space.start
            array[row] = value

    def _observation(self) -> Observation:
        return {leaf.key: self._tensor(array.copy()) for leaf, array in self._current}

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.to(self.device)


def cannot_draw(env: object) -> InputError:
    return InputError(
        f"{env} does not draw pictures. Build it with render_mode='rgb_array' to record a video."
    )
