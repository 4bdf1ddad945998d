"""TorchRL's collector and buffer, with n-step returns, priorities and the compiled learner."""

import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import modularl_td3 as td3

GAMMA = 0.98


def main(steps: int = 15_000) -> float:
    torch.manual_seed(0)
    env = td3.make_env("Pendulum-v1", num_envs=4, seed=0)
    architecture = td3.Architecture.from_env(env, hidden_sizes=(64, 64))
    actor = td3.make_actor(architecture)
    critics = [td3.make_critic(architecture) for _ in range(2)]
    loss = td3.TD3Loss(actor, critics, action_spec=env.action_spec, gamma=GAMMA)
    learner = td3.TD3Learner(loss, lr=1e-3, batch_size=128)

    collector = Collector(
        env,
        TensorDictSequential(actor, td3.OUNoise(env.action_spec)),
        frames_per_batch=100,
        total_frames=steps,
        init_random_frames=1000,
        postproc=td3.NStep(3, GAMMA),
    )
    sampler = td3.PrioritizedSampler(steps, alpha=0.6, beta=0.4)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(steps), sampler=sampler)
    for batch in collector:
        buffer.extend(batch.flatten())
        if len(buffer) >= 1000:
            learner.learn(buffer, num_updates=batch.numel())
    collector.shutdown()

    episodes = td3.make_env("Pendulum-v1", num_envs=20, seed=1).rollout(200, actor)
    return episodes["next", "reward"].sum(dim=1).mean().item()


if __name__ == "__main__":
    print(f"Mean return {main():.0f}")
