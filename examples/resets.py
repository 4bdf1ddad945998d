"""Periodic resets (Nikishin et al., 2022): forget the networks, keep the data, and learn again."""

import torch
from tensordict.nn import TensorDictSequential
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import modularl_td3 as td3

WARMUP_STEPS, UPDATES_PER_STEP = 500, 4


def main(steps: int = 6000, reset_every: int = 2000, seed: int = 0) -> float:
    torch.manual_seed(seed)
    env = td3.make_env("Pendulum-v1", seed=seed)
    shape = td3.Architecture.from_env(env, hidden_sizes=(64, 64))
    actor, critics = td3.make_actor(shape), [td3.make_critic(shape) for _ in range(2)]
    loss = td3.TD3Loss(actor, critics, action_spec=env.action_spec, gamma=0.98)
    learner = td3.TD3Learner(loss, lr=1e-3, batch_size=128)

    policy = TensorDictSequential(actor, td3.GaussianNoise(env.action_spec, sigma=0.3))
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(steps))
    for batch in td3.DeviceCollector(env, policy, frames_per_batch=50, total_frames=steps):
        if len(buffer) and len(buffer) % reset_every == 0:
            # Both work in place, so nothing is compiled anew.
            loss.reset_parameters_recursive()
            learner.reset_optimizers()
        buffer.extend(batch.flatten())
        if len(buffer) >= WARMUP_STEPS:
            learner.learn(buffer, num_updates=UPDATES_PER_STEP * batch.numel())

    episodes = td3.make_env("Pendulum-v1", num_envs=20, seed=seed + 1)
    with torch.no_grad():
        return episodes.rollout(200, actor)["next", "reward"].sum(dim=1).mean().item()


if __name__ == "__main__":
    print(f"Mean return {main():.0f}")
