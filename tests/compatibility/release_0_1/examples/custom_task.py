"""A task of your own, written as tensor functions: steer a puck to a goal."""

from typing import Any

import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor

from modularl_td3 import TensorEnv, make_env

State = dict[str, Tensor]


class Puck(TensorEnv):
    observation_space = Box(-float("inf"), float("inf"), (4,))  # of one environment
    action_space = Box(-1, 1, (2,))
    max_episode_steps = 100

    def initial_state(self, random: Any) -> State:
        # Every tensor has one row per environment.
        return {"offset": random.uniform(-1, 1, size=2), "speed": 0.1 * random.normal(size=2)}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        speed = 0.9 * state["speed"] + 0.1 * action
        offset = state["offset"] + 0.1 * speed
        distance = offset.norm(dim=-1)
        return {"offset": offset, "speed": speed}, -distance, distance < 0.05

    def observe(self, state: State) -> Tensor:
        return torch.cat([state["offset"], state["speed"]], dim=-1)


def steer(step: TensorDict) -> TensorDict:
    offset, speed = step["observation"].chunk(2, dim=-1)
    return step.set("action", (-4 * offset - 2 * speed).clamp(-1, 1))


if __name__ == "__main__":
    env = make_env(Puck, num_envs=1024, seed=0)
    ends = env.rollout(100, steer, break_when_any_done=False)["next", "terminated"]
    print(f"{ends.any(dim=1).float().mean():.0%} of the pucks reached the goal")
