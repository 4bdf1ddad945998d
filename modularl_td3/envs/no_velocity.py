"""Gymnasium's Pendulum and CartPole with their velocities zeroed: tasks that need memory."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv


class HideVelocity(gym.ObservationWrapper):
    """Zero the given entries of the observation."""

    def __init__(self, env: gym.Env, entries: list[int]) -> None:
        super().__init__(env)
        self.entries = entries

    def observation(self, observation: np.ndarray) -> np.ndarray:
        observation = observation.copy()
        observation[self.entries] = 0
        return observation


def pendulum(**options: Any) -> gym.Env:
    return HideVelocity(PendulumEnv(**options), entries=[2])


def cart_pole(**options: Any) -> gym.Env:
    return HideVelocity(CartPoleEnv(**options), entries=[1, 3])
