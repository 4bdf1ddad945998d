from tensordict.nn import TensorDictSequential
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import modularl_td3 as td3

env = td3.make_env("Pendulum-v1", num_envs=4)
architecture = td3.Architecture.from_env(env, hidden_sizes=(64, 64))
actor, critics = td3.make_actor(architecture), [td3.make_critic(architecture) for _ in range(2)]
loss = td3.TD3Loss(actor, critics, action_spec=env.action_spec)
learner = td3.TD3Learner(loss, actor_lr=1e-3, critic_lr=lambda updates: 1e-3 * 0.9999**updates)

policy = TensorDictSequential(actor, td3.GaussianNoise(env.action_spec))
buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100_000))
for batch in td3.DeviceCollector(env, policy, frames_per_batch=100, total_frames=300):
    buffer.extend(batch.flatten())
    metrics = learner.learn(buffer, num_updates=25)
