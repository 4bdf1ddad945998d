"""Tasks that reward speed along x on an endless flat floor."""

from typing import ClassVar

import torch
from torch import Tensor

from modularl_td3.envs.mujoco.task import MujocoTask


class Locomotion(MujocoTask):
    """Measures the forward speed, and starts every step above the origin.

    The floor is the same everywhere and no task observes where on it the robot is, so the shift
    changes nothing, except that float32 stays as precise after a kilometre as at the start.
    """

    floor_axes: ClassVar[int] = 1  # how many leading entries of qpos say where on the floor

    def __init__(self, *, num_envs: int = 1, device: torch.device | str = "cpu") -> None:
        super().__init__(num_envs=num_envs, device=device)
        # How far `forward_position` was ahead of the root when the last step or reset ended.
        self._lead = self.sim.qpos.new_zeros(num_envs, 1)

    def forward_position(self) -> Tensor:
        """Return the [N, 1] x coordinate whose speed is rewarded."""
        return self.sim.qpos[:, :1]

    def pose(self) -> Tensor:
        """Return qpos without the place on the floor."""
        return self.sim.qpos[:, self.floor_axes :]

    def move(self, action: Tensor) -> Tensor:
        """Step the simulator, and return the [N, 1] mean forward speed during the step."""
        self.sim.qpos[:, : self.floor_axes].zero_()
        self.sim.step(action)
        position = self.forward_position()
        speed = (position - self._lead) / self.sim.dt
        torch.sub(position, self.sim.qpos[:, :1], out=self._lead)
        return speed

    def start_from(self, mask: Tensor, qpos: Tensor, qvel: Tensor) -> None:
        super().start_from(mask, qpos, qvel)
        lead = self.forward_position() - self.sim.qpos[:, :1]
        torch.where(mask, lead, self._lead, out=self._lead)

    def _state(self) -> dict[str, Tensor]:
        return {**super()._state(), "lead": self._lead}


def squared_norm(values: Tensor) -> Tensor:
    """Sum the squares of each world's values: [N, ...] -> [N, 1]."""
    return values.flatten(1).square().sum(-1, keepdim=True)
