"""Hopper-v5."""

import torch
from torch import Tensor

from modularl_td3.envs.mujoco.locomotion import Locomotion, squared_norm


class Hopper(Locomotion):
    """A planar leg that must stay high and upright."""

    xml_file = "hopper.xml"
    frame_skip = 4
    observation_size = 11
    reset_noise = 5e-3

    def observe(self) -> Tensor:
        return torch.cat([self.pose, self.sim.qvel.clamp(-10, 10)], -1)

    def judge(self, action: Tensor) -> tuple[Tensor, Tensor]:
        speed = self.measure_speed()
        height, pitch = self.sim.qpos[:, 1:2], self.sim.qpos[:, 2:3]
        largest = torch.cat([self.sim.qpos[:, 2:], self.sim.qvel], -1).abs().amax(-1, keepdim=True)
        healthy = (height > 0.7) & (pitch.abs() < 0.2) & (largest < 100)
        return speed + healthy - 1e-3 * squared_norm(action), ~healthy
