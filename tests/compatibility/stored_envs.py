"""The environments that the stored runs' settings name."""

import numpy as np
import torch
from gymnasium.spaces import Box, Dict

import modularl_td3 as td3


class Stripe(td3.TensorEnv):
    """A dim stripe in a 16×16 image, which the action moves."""

    observation_space = Dict(camera=Box(0, 255, (16, 16), np.uint8), place=Box(-1, 1, (1,)))
    action_space = Box(-1, 1, (1,))
    max_episode_steps = 12

    def initial_state(self, random):
        return {"place": random.uniform(-1, 1)}

    def transition(self, state, action):
        place = (state["place"] + action / 4).clamp(-1, 1)
        return {"place": place}, -place.abs(), False

    def observe(self, state):
        near = (torch.linspace(-1, 1, 16) - state["place"]).abs() < 0.2
        return {"camera": near.to(torch.uint8)[:, None].expand(-1, 16, 16), "place": state["place"]}


class Reach(td3.TensorEnv):
    """A point on a line, which has to come near a goal."""

    observation_space = Dict(
        dict.fromkeys(("observation", "achieved_goal", "desired_goal"), Box(-9, 9, (1,)))
    )
    action_space = Box(-1, 1, (1,))
    max_episode_steps = 7

    def initial_state(self, random):
        return {"place": random.uniform(-1, 1), "goal": random.uniform(-2, 2)}

    def transition(self, state, action):
        place, goal = state["place"] + action, state["goal"]
        return {"place": place, "goal": goal}, self.compute_reward(place, goal, {}), False

    def observe(self, state):
        place = state["place"]
        return {"observation": place, "achieved_goal": place, "desired_goal": state["goal"]}

    def compute_reward(self, achieved, desired, info):
        return ((achieved - desired).abs() < 0.2).float() - 1
