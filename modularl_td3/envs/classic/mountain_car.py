"""MountainCarContinuous-v0: rock a weak car out of a valley."""

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from modularl_td3.envs.random import Draws
from modularl_td3.envs.tensor_env import State, TensorEnv

LEFT_WALL, GOAL, RIGHT_WALL = -1.2, 0.45, 0.6
MAX_SPEED = 0.07
POWER = 0.0015
GRAVITY = 0.0025


class MountainCarContinuous(TensorEnv):
    observation_space = Box(
        np.array([LEFT_WALL, -MAX_SPEED], dtype=np.float32),
        np.array([RIGHT_WALL, MAX_SPEED], dtype=np.float32),
    )
    action_space = Box(-1, 1, (1,))
    max_episode_steps = 999

    def initial_state(self, random: Draws) -> State:
        position = random.uniform(-0.6, -0.4)
        return {"position": position, "speed": torch.zeros_like(position)}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        acceleration = POWER * action.clamp(-1, 1) - GRAVITY * torch.cos(3 * state["position"])
        speed = (state["speed"] + acceleration).clamp(-MAX_SPEED, MAX_SPEED)
        position = (state["position"] + speed).clamp(LEFT_WALL, RIGHT_WALL)
        speed = torch.where((position <= LEFT_WALL) & (speed < 0), 0, speed)
        arrived = (position >= GOAL) & (speed >= 0)
        reward = 100.0 * arrived - 0.1 * action**2  # Gymnasium charges for the unclipped action
        return {"position": position, "speed": speed}, reward, arrived

    def observe(self, state: State) -> Tensor:
        return torch.cat([state["position"], state["speed"]], dim=-1)
