"""CartPole-v1: balance a pole by pushing its cart left or right."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from modularl_td3.envs.random import Draws
from modularl_td3.envs.tensor_env import State, TensorEnv

GRAVITY = 9.8
POLE_MASS, TOTAL_MASS = 0.1, 1.1
HALF_LENGTH = 0.5
FORCE = 10.0
DT = 0.02
MAX_POSITION, MAX_ANGLE = 2.4, math.radians(12)
LIMITS = np.array([2 * MAX_POSITION, np.inf, 2 * MAX_ANGLE, np.inf], dtype=np.float32)
ENTRIES = ("position", "speed", "angle", "spin")


class CartPole(TensorEnv):
    observation_space = Box(-LIMITS, LIMITS)
    action_space = Discrete(2)
    max_episode_steps = 500

    def initial_state(self, random: Draws) -> State:
        return {name: random.uniform(-0.05, 0.05) for name in ENTRIES}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        position, speed, angle, spin = (state[name] for name in ENTRIES)
        force = FORCE * (2 * action.unsqueeze(-1) - 1)
        sin, cos = angle.sin(), angle.cos()
        push = (force + POLE_MASS * HALF_LENGTH * spin**2 * sin) / TOTAL_MASS
        inertia = HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS)
        pole_acceleration = (GRAVITY * sin - cos * push) / inertia
        cart_acceleration = push - POLE_MASS * HALF_LENGTH * pole_acceleration * cos / TOTAL_MASS
        state = {
            "position": position + DT * speed,
            "speed": speed + DT * cart_acceleration,
            "angle": angle + DT * spin,
            "spin": spin + DT * pole_acceleration,
        }
        failed = (state["position"].abs() > MAX_POSITION) | (state["angle"].abs() > MAX_ANGLE)
        return state, torch.ones_like(position), failed

    def observe(self, state: State) -> Tensor:
        return torch.cat([state[name] for name in ENTRIES], dim=-1)


class CartPoleNoVel(CartPole):
    def observe(self, state: State) -> Tensor:
        hidden = torch.zeros_like(state["speed"])
        return super().observe({**state, "speed": hidden, "spin": hidden})
