"""Swing up a pendulum that is seen only through a 32×32 camera."""

from typing import Any

import gymnasium as gym
import numpy as np

import modularl_td3 as td3

SIDE, LENGTH, HALF_WIDTH = 32, 13, 2  # in pixels
DOWN, RIGHT = np.mgrid[:SIDE, :SIDE].astype(np.float32) - (SIDE - 1) / 2

SETTINGS = {
    "recipe": "td3-modern",  # at this learning rate, plain td3 can stick at the action's bounds
    "steps": 12_000,
    "warmup_steps": 1000,
    "updates_per_step": 0.5,
    "n_steps": 3,
    "gamma": 0.98,
    "lr": 1e-3,
    "tau": 0.01,
    "batch_size": 64,
    "eval_every": 0,
    "hidden_sizes": (128, 128),
    "encoder_channels": 16,
    "exploration_noise": 0.2,
}


def draw(observation: np.ndarray) -> np.ndarray:
    """Return the rod as a grey image. Its edges are smooth, so that a small turn shows."""
    cos, sin, _ = observation
    along = (-DOWN * cos - RIGHT * sin).clip(0, LENGTH)
    distance = np.hypot(DOWN + along * cos, RIGHT + along * sin)
    return (255 * (HALF_WIDTH + 0.5 - distance).clip(0, 1)).astype(np.uint8)


def filmed_pendulum() -> gym.Env:
    image = gym.spaces.Box(0, 255, (SIDE, SIDE), np.uint8)
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), draw, image)


def main(**settings: Any) -> float:
    run = td3.train(filmed_pendulum, **SETTINGS | settings)
    return run.evaluate(episodes=50).mean().item()


if __name__ == "__main__":
    print(f"Mean return: {main():.0f}")
