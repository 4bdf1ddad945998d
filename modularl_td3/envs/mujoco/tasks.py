"""Six of Gymnasium's v5 tasks."""

import warnings
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from modularl_td3.envs.mujoco.env import MuJoCoEnv
from modularl_td3.envs.random import Draws

ASSETS = files("gymnasium") / "envs" / "mujoco" / "assets"


class GymnasiumTask(MuJoCoEnv):
    reset_noise: float
    normal_velocity = False  # whether an episode's first velocities are normal, or else uniform
    reads_bodies, lags = False, True
    # A floor contact takes 4 rows of constraints, and a joint at its limit takes 1.
    max_contacts, max_constraints = 10, 40

    def load_model(self) -> Any:
        import mujoco

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*settotalmass")  # in half_cheetah.xml
            model = super().load_model()
        model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON  # humanoid.xml asks for PGS; Warp has none
        return model

    def initial_state(self, random: Draws) -> dict[str, Tensor]:
        noise = self.reset_noise
        positions, speeds = self.data.qpos.shape[1], self.data.qvel.shape[1]
        qpos = self.default_qpos + random.uniform(-noise, noise, positions)
        if self.normal_velocity:
            return {"qpos": qpos, "qvel": noise * random.normal(speeds)}
        return {"qpos": qpos, "qvel": random.uniform(-noise, noise, speeds)}


class InvertedPendulum(GymnasiumTask):
    """A cart that earns 1 for each step that its pole ends within 0.2 rad of upright."""

    xml, frame_skip, reset_noise = str(ASSETS / "inverted_pendulum.xml"), 2, 0.01
    max_contacts, max_constraints = 1, 4  # nothing collides

    def observe(self) -> Tensor:
        return torch.cat([self.data.qpos, self.data.qvel], -1)

    def rewards(self, action: Tensor) -> dict[str, Tensor]:
        return {"upright": ~self.terminated()}

    def terminated(self) -> Tensor:
        return ~(self.joint("hinge").qpos.abs() <= 0.2)


class Locomotion(GymnasiumTask):
    """Rewards speed along x, and starts every step above the origin.

    The floor is the same everywhere and no task observes where on it the robot is, so the shift
    changes nothing, except that float32 stays as precise after a kilometre as at the start.
    """

    floor_axes = 1  # how many leading entries of qpos say where on the floor

    @property
    def pose(self) -> Tensor:
        return self.data.qpos[:, self.floor_axes :]

    def forward_position(self) -> Tensor:
        """Return the [N, 1] x coordinate whose speed is rewarded."""
        return self.data.qpos[:, :1]

    def speed(self) -> Tensor:
        return (self.forward_position() - self.state["lead"]) / self.dt

    def apply_action(self, action: Tensor) -> None:
        super().apply_action(action)
        self.data.qpos[:, : self.floor_axes].zero_()

    def update_state(self, random: Draws) -> dict[str, Tensor]:
        return {"lead": self.forward_position() - self.data.qpos[:, :1]}  # ahead of the root


class HalfCheetah(Locomotion):
    """A planar runner that never terminates."""

    xml, frame_skip, reset_noise = str(ASSETS / "half_cheetah.xml"), 5, 0.1
    normal_velocity = True

    def observe(self) -> Tensor:
        return torch.cat([self.pose, self.data.qvel], -1)

    def rewards(self, action: Tensor) -> dict[str, Tensor]:
        return {"forward": self.speed(), "control": -0.1 * squared_norm(action)}


class Walker2d(Locomotion):
    """A planar biped that must stay high and upright."""

    xml, frame_skip, reset_noise = str(ASSETS / "walker2d_v5.xml"), 4, 5e-3

    def observe(self) -> Tensor:
        return torch.cat([self.pose, self.data.qvel.clamp(-10, 10)], -1)

    def rewards(self, action: Tensor) -> dict[str, Tensor]:
        control = -1e-3 * squared_norm(action)
        return {"forward": self.speed(), "healthy": ~self.terminated(), "control": control}

    def terminated(self) -> Tensor:
        height, pitch = self.joint("rootz").qpos, self.joint("rooty").qpos
        return ~((height > 0.8) & (height < 2) & (pitch.abs() < 1))


class Hopper(Walker2d):
    """A planar leg that must stay high and upright."""

    xml = str(ASSETS / "hopper.xml")

    def terminated(self) -> Tensor:
        height, pitch = self.joint("rootz").qpos, self.joint("rooty").qpos
        largest = (
            torch.cat([self.data.qpos[:, 2:], self.data.qvel], -1).abs().amax(-1, keepdim=True)
        )
        return ~((height > 0.7) & (pitch.abs() < 0.2) & (largest < 100))


class Ant(Locomotion):
    """A quadruped that must keep its torso between 0.2 m and 1 m high."""

    xml, frame_skip, reset_noise = str(ASSETS / "ant.xml"), 5, 0.1
    normal_velocity, floor_axes, reads_bodies = True, 2, True
    max_contacts, max_constraints = 32, 112  # for all of its 25 contacts and 8 joint limits

    def forward_position(self) -> Tensor:
        return self.body("torso").xpos[:, :1]

    def observe(self) -> Tensor:
        forces = self.data.cfrc_ext[:, 1:].clamp(-1, 1)  # body 0 is the world
        return torch.cat([self.pose, self.data.qvel, forces.flatten(1)], -1)

    def rewards(self, action: Tensor) -> dict[str, Tensor]:
        return {
            "forward": self.speed(),
            "healthy": ~self.terminated(),
            "control": -0.5 * squared_norm(action),
            "contact": -5e-4 * squared_norm(self.data.cfrc_ext.flatten(1).clamp(-1, 1)),
        }

    def terminated(self) -> Tensor:
        height = self.data.qpos[:, 2]
        return ~((height >= 0.2) & (height <= 1))


class Humanoid(Locomotion):
    """A biped that must keep its torso between 1 m and 2 m high."""

    xml, frame_skip, reset_noise = str(ASSETS / "humanoid.xml"), 5, 1e-2
    floor_axes, reads_bodies = 2, True
    max_contacts, max_constraints = 32, 80  # also for the limbs that are merely near each other

    def forward_position(self) -> Tensor:
        return self.body("torso").subtree_com[:, :1]

    def observe(self) -> Tensor:
        data = self.data
        parts = [
            self.pose,
            data.qvel,
            data.cinert[:, 1:],  # body 0 is the world
            data.cvel[:, 1:],
            data.qfrc_actuator[:, 6:],  # no motor drives the root
            data.cfrc_ext[:, 1:],
        ]
        return torch.cat([part.flatten(1) for part in parts], -1)

    def rewards(self, action: Tensor) -> dict[str, Tensor]:
        return {
            "forward": 1.25 * self.speed(),
            "healthy": 5 * ~self.terminated(),
            "control": -0.1 * squared_norm(action),
            "contact": -(5e-7 * squared_norm(self.data.cfrc_ext.flatten(1))).clamp(max=10),
        }

    def terminated(self) -> Tensor:
        height = self.data.qpos[:, 2]
        return ~((height > 1) & (height < 2))


def squared_norm(values: Tensor) -> Tensor:
    """[N, size] -> [N]"""
    return (values * values).sum(-1)
