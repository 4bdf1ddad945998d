"""InvertedPendulum-v5."""

import torch
from torch import Tensor

from modularl_td3.envs.mujoco.task import MujocoTask


class InvertedPendulum(MujocoTask):
    """A cart that earns 1 for each step that its pole ends within 0.2 rad of upright."""

    xml_file = "inverted_pendulum.xml"
    frame_skip = 2
    observation_size = 4
    reset_noise = 0.01
    max_contacts = 1  # nothing collides
    max_constraints = 4

    def observe(self) -> Tensor:
        return torch.cat([self.sim.qpos, self.sim.qvel], -1)

    def judge(self, action: Tensor) -> tuple[Tensor, Tensor]:
        upright = self.sim.qpos[:, 1:].abs() <= 0.2
        return upright.float(), ~upright
