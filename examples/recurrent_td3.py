"""Pendulum without its velocity, solved by a GRU that learns from slices of episodes."""

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.modules import MLP, GRUModule, TanhModule

import modularl_td3 as td3

MEMORY, SLICE, WARMUP_STEPS = 32, 8, 1000


def head(inputs: int, in_keys: list[str], out_key: str) -> TensorDictModule:
    mlp = MLP(inputs, 1, num_cells=[64, 64], activation_class=nn.ReLU)
    return TensorDictModule(mlp, in_keys, [out_key])


def main(steps: int = 30_000, seed: int = 0) -> float:
    torch.manual_seed(seed)
    env = td3.make_env("PendulumNoVel-v1", seed=seed)
    # One GRU serves all networks, so the states that the policy stores start every slice.
    gru = GRUModule(3, MEMORY, in_key="observation", out_key="memory")
    actor = TensorDictSequential(
        gru, head(MEMORY, ["memory"], "action"), TanhModule(["action"], low=-2, high=2)
    )
    critics = [
        TensorDictSequential(gru, head(MEMORY + 1, ["memory", "action"], "state_action_value"))
        for _ in range(2)
    ]
    loss = td3.TD3Loss(
        actor, critics, action_spec=env.action_spec, gamma=0.98, shared_learns_from="critics"
    )
    learner = td3.TD3Learner(loss, lr=2e-3, batch_size=32 * SLICE)

    noise = td3.GaussianNoise(env.action_spec, sigma=1.0, final_sigma=0.1, decay_steps=5000)
    policy = TensorDictSequential(actor, noise)
    sampler = SliceSampler(slice_len=SLICE, traj_key=("collector", "traj_ids"), cache_values=True)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(steps), sampler=sampler)
    for batch in td3.DeviceCollector(env, policy, frames_per_batch=100, total_frames=steps):
        buffer.extend(batch.flatten())
        if len(buffer) >= WARMUP_STEPS:
            learner.learn(buffer, num_updates=50)

    episodes = td3.make_env("PendulumNoVel-v1", num_envs=20, seed=seed + 1)
    collector = td3.DeviceCollector(episodes, actor, frames_per_batch=20 * 200)
    return collector.next()["next", "reward"].sum(dim=1).mean().item()


if __name__ == "__main__":
    print(f"Mean return {main():.0f}")
