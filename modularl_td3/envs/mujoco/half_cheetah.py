"""HalfCheetah-v5."""

import torch
from torch import Tensor

from modularl_td3.envs.mujoco.locomotion import Locomotion, squared_norm
from modularl_td3.envs.random import Draws


class HalfCheetah(Locomotion):
    """A planar runner that never terminates."""

    xml_file = "half_cheetah.xml"
    frame_skip = 5
    observation_size = 17
    reset_noise = 0.1

    def initial_velocity(self, draws: Draws) -> Tensor:
        return self.reset_noise * draws.normal(self.sim.model.nv)

    def observe(self) -> Tensor:
        return torch.cat([self.pose, self.sim.qvel], -1)

    def judge(self, action: Tensor) -> tuple[Tensor, Tensor]:
        reward = self.measure_speed() - 0.1 * squared_norm(action)
        return reward, torch.zeros_like(reward, dtype=torch.bool)
