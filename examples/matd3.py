"""MATD3 (Ackermann et al., 2019): each agent acts on what it sees, and the critics see them all."""

from typing import Any

import torch
from gymnasium.spaces import Box
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import MultiAgentMLP

import modularl_td3 as td3

AGENTS, WARMUP_STEPS = 3, 1000
State = dict[str, Tensor]


class Rendezvous(td3.TensorEnv):
    """The team is rewarded for being close together. An agent sees where the others are."""

    observation_space = Box(-float("inf"), float("inf"), (AGENTS, 2 * (AGENTS - 1)))
    action_space = Box(-1, 1, (AGENTS, 2))
    max_episode_steps = 25

    def initial_state(self, random: Any) -> State:
        return {"places": random.uniform(-1, 1, size=2 * AGENTS).unflatten(-1, (AGENTS, 2))}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, bool]:
        places = state["places"] + 0.1 * action
        spread = (places - places.mean(dim=1, keepdim=True)).norm(dim=-1).mean(dim=1)
        return {"places": places}, -spread, False

    def observe(self, state: State) -> Tensor:
        places = state["places"]
        return torch.cat([places.roll(n, dims=1) - places for n in range(1, AGENTS)], dim=-1)


def network(inputs: int, outputs: int, *, centralized: bool) -> MultiAgentMLP:
    options = {"share_params": True, "num_cells": [64, 64], "activation_class": nn.ReLU}
    return MultiAgentMLP(inputs, outputs, AGENTS, centralized=centralized, **options)


def main(steps: int = 10_000, seed: int = 0) -> float:
    torch.manual_seed(seed)
    env = td3.make_env(Rendezvous, num_envs=4, seed=seed)
    seen, keys = 2 * (AGENTS - 1), (["observation", "action"], ["state_action_value"])
    decide = nn.Sequential(network(seen, 2, centralized=False), nn.Tanh())
    actor = TensorDictModule(decide, ["observation"], ["action"])
    # A critic writes a value for each agent, and the team's one reward serves them all.
    critics = [TensorDictModule(network(seen + 2, 1, centralized=True), *keys) for _ in range(2)]
    loss = td3.TD3Loss(actor, critics, action_spec=env.action_spec, gamma=0.9)
    learner = td3.TD3Learner(loss, lr=1e-3, batch_size=128)

    policy = TensorDictSequential(actor, td3.GaussianNoise(env.action_spec, sigma=0.3))
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(steps))
    for batch in td3.DeviceCollector(env, policy, frames_per_batch=100, total_frames=steps):
        buffer.extend(batch.flatten())
        if len(buffer) >= WARMUP_STEPS:
            learner.learn(buffer, num_updates=50)

    episodes = td3.make_env(Rendezvous, num_envs=100, seed=seed + 1)
    with torch.no_grad():
        return episodes.rollout(25, actor)["next", "reward"].sum(dim=1).mean().item()


if __name__ == "__main__":
    print(f"Mean return {main():.1f}")
