"""Tasks that reward speed along x on an endless flat floor."""

from typing import ClassVar

import torch
from torch import Tensor

from modularl_td3.envs.base import Observation
from modularl_td3.envs.mujoco.task import MujocoTask


class Locomotion(MujocoTask):
    """Measures the forward speed, and starts every step above the origin.

    The floor is the same everywhere and no task observes where on it the robot is, so the shift
    changes nothing, except that float32 stays as precise after a kilometre as at the start.
    """

    floor_axes: ClassVar[int] = 1  # how many leading entries of qpos say where on the floor

    def __init__(self, *, num_envs: int = 1, device: torch.device | str = "cpu") -> None:
        super().__init__(num_envs=num_envs, device=device)
        self.pose = self.sim.qpos[:, self.floor_axes :]  # live views, as `sim.qpos` is
        self._place = self.sim.qpos[:, : self.floor_axes]
        self._root_x = self.sim.qpos[:, :1]
        # How far `forward_position` was ahead of the root when the last step or reset ended.
        self._lead = self.sim.qpos.new_zeros(num_envs, 1)

    def forward_position(self) -> Tensor:
        """Return the [N, 1] x coordinate whose speed is rewarded."""
        return self._root_x

    def begin_step(self, action: Tensor) -> None:
        super().begin_step(action)
        self._place.zero_()

    def measure_speed(self) -> Tensor:
        """Return the [N, 1] mean forward speed during the step. Call it once after each."""
        position = self.forward_position()
        speed = (position - self._lead) / self.sim.dt
        self._lead.copy_(position - self._root_x)
        return speed

    def end_restart(self, mask: Tensor) -> Observation:
        lead = self.forward_position() - self._root_x
        self._lead.copy_(lead.where(mask, self._lead))
        return super().end_restart(mask)

    def _state(self) -> dict[str, Tensor]:
        return {**super()._state(), "lead": self._lead}


def squared_norm(values: Tensor) -> Tensor:
    """Sum the squares of each world's values: [N, size] -> [N, 1]."""
    return (values * values).sum(-1, keepdim=True)
