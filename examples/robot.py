"""An arm from an MJCF file learns to reach a goal, whatever its mass and its motors' strength.

Run `python -m examples.robot`. With `device="cuda"`, MuJoCo Warp steps the same class.
"""

from typing import Any

import torch
from torch import Tensor

import modularl_td3 as td3


class Reach(td3.MuJoCoEnv):
    xml = "reach.xml"
    frame_skip = 4
    max_episode_steps = 50
    observation_noise = 0.002

    def initial_state(self, random: Any) -> dict[Any, Tensor]:
        return {
            ("qpos", "shoulder"): random.uniform(-1, 1),
            ("qpos", "elbow"): random.uniform(0.5, 2),
            "goal": random.uniform(0.1, 0.33, 2),
        }

    def randomize(self, random: Any) -> dict[Any, Tensor]:
        return {("mass", "lower"): random.uniform(0.5, 2), "gain": random.uniform(0.8, 1.2)}

    def error(self) -> Tensor:
        return self.state["goal"] - self.site("tip").xpos[:, :2]

    def observe(self) -> Tensor:
        angles = self.data.qpos
        return torch.cat([angles.sin(), angles.cos(), self.data.qvel, self.error()], -1)

    def privileged(self) -> Tensor:
        return torch.cat([self.parameter("mass", "lower"), self.sensor("speed")[:, :2]], -1)

    def rewards(self, action: Tensor) -> dict[str, Tensor]:
        return {"distance": -self.error().norm(dim=-1), "effort": -0.02 * action.square().sum(-1)}


SETTINGS: dict[str, Any] = {
    "recipe": "td3-modern",
    "steps": 24_000,
    "num_envs": 16,
    "hidden_sizes": (64, 64),
    "gamma": 0.95,
    "updates_per_step": 0.5,
    "eval_every": 8000,
}


def main(**settings: Any) -> float:
    run = td3.train(Reach, **SETTINGS | settings)
    return run.evaluate(episodes=50).mean().item()


if __name__ == "__main__":
    print(f"Mean return: {main():.2f}")
