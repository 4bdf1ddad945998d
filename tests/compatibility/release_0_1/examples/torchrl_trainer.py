"""The compiled learner and collector inside TorchRL's `Trainer`."""

import torch
from tensordict.nn import TensorDictSequential
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.trainers import ReplayBufferTrainer, Trainer

import modularl_td3 as td3


def main(steps: int = 15_000) -> float:
    torch.manual_seed(0)
    env = td3.make_env("Pendulum-v1", num_envs=4, seed=0)
    architecture = td3.Architecture.from_env(env, hidden_sizes=(64, 64))
    actor = td3.make_actor(architecture)
    critics = [td3.make_critic(architecture) for _ in range(2)]
    loss = td3.TD3Loss(actor, critics, action_spec=env.action_spec, gamma=0.98)

    noise = td3.GaussianNoise(env.action_spec, sigma=1.0, final_sigma=0.1, decay_steps=2000)
    policy = TensorDictSequential(actor, noise)
    trainer = Trainer(
        collector=td3.DeviceCollector(env, policy, frames_per_batch=100, total_frames=steps),
        total_frames=steps,
        frame_skip=1,
        optim_steps_per_batch=100,
        loss_module=loss,
        optimization_stepper=td3.TD3Stepper(td3.TD3Learner(loss, lr=1e-3)),
        progress_bar=False,
    )
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(steps), batch_size=128)
    ReplayBufferTrainer(buffer, flatten_tensordicts=True).register(trainer)
    trainer.train()

    episodes = td3.make_env("Pendulum-v1", num_envs=20, seed=1).rollout(200, actor)
    return episodes["next", "reward"].sum(dim=1).mean().item()


if __name__ == "__main__":
    print(f"Mean return {main():.0f}")
