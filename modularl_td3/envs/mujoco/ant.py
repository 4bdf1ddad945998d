"""Ant-v5."""

import torch
from torch import Tensor

from modularl_td3.envs.mujoco.locomotion import Locomotion, squared_norm
from modularl_td3.envs.random import Draws

TORSO = 1  # body 0 is the world


class Ant(Locomotion):
    """A quadruped that must keep its torso between 0.2 m and 1 m high."""

    xml_file = "ant.xml"
    frame_skip = 5
    observation_size = 105
    reset_noise = 0.1
    floor_axes = 2
    body_quantities = True
    max_contacts = 32
    max_constraints = 112  # all 25 contacts that the model can make, and its 8 joint limits

    def initial_velocity(self, draws: Draws) -> Tensor:
        return self.reset_noise * draws.normal(self.sim.model.nv)

    def forward_position(self) -> Tensor:
        return self.sim.xpos[:, TORSO, :1]

    def observe(self) -> Tensor:
        forces = self.sim.cfrc_ext[:, TORSO:].clamp(-1, 1)
        return torch.cat([self.pose, self.sim.qvel, forces.flatten(1)], -1)

    def judge(self, action: Tensor) -> tuple[Tensor, Tensor]:
        speed = self.measure_speed()
        height = self.sim.qpos[:, 2:3]
        healthy = (height >= 0.2) & (height <= 1)
        contact_cost = 5e-4 * squared_norm(self.sim.cfrc_ext.flatten(1).clamp(-1, 1))
        return speed + healthy - 0.5 * squared_norm(action) - contact_cost, ~healthy
