"""Walker2d-v5."""

import torch
from torch import Tensor

from modularl_td3.envs.mujoco.locomotion import Locomotion, squared_norm


class Walker2d(Locomotion):
    """A planar biped that must stay high and upright."""

    xml_file = "walker2d_v5.xml"
    frame_skip = 4
    observation_size = 17
    reset_noise = 5e-3

    def observe(self) -> Tensor:
        return torch.cat([self.pose, self.sim.qvel.clamp(-10, 10)], -1)

    def judge(self, action: Tensor) -> tuple[Tensor, Tensor]:
        speed = self.measure_speed()
        height, pitch = self.sim.qpos[:, 1:2], self.sim.qpos[:, 2:3]
        healthy = (height > 0.8) & (height < 2) & (pitch.abs() < 1)
        return speed + healthy - 1e-3 * squared_norm(action), ~healthy
