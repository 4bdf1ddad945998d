"""Humanoid-v5."""

import torch
from torch import Tensor

from modularl_td3.envs.mujoco.locomotion import Locomotion, squared_norm


class Humanoid(Locomotion):
    """A biped that must keep its torso between 1 m and 2 m high."""

    xml_file = "humanoid.xml"
    frame_skip = 5
    observation_size = 348
    reset_noise = 1e-2
    floor_axes = 2
    body_quantities = True
    max_contacts = 32  # also holds the pairs of limbs that are merely near each other
    max_constraints = 80

    def __init__(self, *, num_envs: int = 1, device: torch.device | str = "cpu") -> None:
        super().__init__(num_envs=num_envs, device=device)
        masses = self.sim.model.body_mass
        self._mass_shares = self.sim.qpos.new_tensor(masses / masses.sum())

    def forward_position(self) -> Tensor:
        return (self.sim.xipos[..., 0] * self._mass_shares).sum(-1, keepdim=True)

    def observe(self) -> Tensor:
        sim = self.sim
        parts = [
            self.pose,
            sim.qvel,
            sim.cinert[:, 1:],  # body 0 is the world
            sim.cvel[:, 1:],
            sim.qfrc_actuator[:, 6:],  # no motor drives the root
            sim.cfrc_ext[:, 1:],
        ]
        return torch.cat([part.flatten(1) for part in parts], -1)

    def judge(self, action: Tensor) -> tuple[Tensor, Tensor]:
        speed = self.measure_speed()
        height = self.sim.qpos[:, 2:3]
        healthy = (height > 1) & (height < 2)
        contact_cost = (5e-7 * squared_norm(self.sim.cfrc_ext.flatten(1))).clamp(max=10)
        reward = 1.25 * speed + 5 * healthy - 0.1 * squared_norm(action) - contact_cost
        return reward, ~healthy
