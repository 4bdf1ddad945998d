"""Pendulum-v1: swing a pole up with a weak motor and hold it there."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from modularl_td3.envs.random import Draws
from modularl_td3.envs.tensor_env import State, TensorEnv

GRAVITY = 10.0  # the pole's mass and length are 1
DT = 0.05
MAX_SPEED = 8.0
MAX_TORQUE = 2.0
LIMITS = np.array([1, 1, MAX_SPEED], dtype=np.float32)


class Pendulum(TensorEnv):
    observation_space = Box(-LIMITS, LIMITS)
    action_space = Box(-MAX_TORQUE, MAX_TORQUE, (1,))
    max_episode_steps = 200

    def initial_state(self, random: Draws) -> State:
        return {"angle": random.uniform(-math.pi, math.pi), "speed": random.uniform(-1, 1)}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, bool]:
        angle, speed = state["angle"], state["speed"]
        torque = action.clamp(-MAX_TORQUE, MAX_TORQUE)
        cost = angle**2 + 0.1 * speed**2 + 0.001 * torque**2
        acceleration = 1.5 * GRAVITY * angle.sin() + 3 * torque
        speed = (speed + DT * acceleration).clamp(-MAX_SPEED, MAX_SPEED)
        angle = angle + DT * speed
        # Keep the angle in [-π, π]: the cost needs that, and float32 would blur a growing one.
        angle = angle - math.tau * torch.round(angle / math.tau)
        return {"angle": angle, "speed": speed}, -cost, False

    def observe(self, state: State) -> Tensor:
        return torch.cat([state["angle"].cos(), state["angle"].sin(), state["speed"]], dim=-1)


class PendulumNoVel(Pendulum):
    def observe(self, state: State) -> Tensor:
        return super().observe({**state, "speed": torch.zeros_like(state["speed"])})
