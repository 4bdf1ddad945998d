from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import modularl_td3 as td3

env = td3.make_env("Pendulum-v1", num_envs=4)
sizes = td3.Architecture.from_env(env)
actor, critics = td3.make_actor(sizes), [td3.make_critic(sizes) for _ in range(2)]
loss = td3.TD3Loss(actor, critics, action_spec=env.action_spec, gamma=0.99)
learner = td3.TD3Learner(loss)

nstep = td3.NStep(3, gamma=0.99)  # the same gamma as the loss
batches = list(Collector(env, actor, frames_per_batch=100, total_frames=300, postproc=nstep))
batches.append(nstep.flush())

sampler = td3.PrioritizedSampler(100_000, alpha=0.6, beta=0.4, anneal_batches=100_000)
buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100_000), sampler=sampler)
for batch in batches:
    buffer.extend(batch.flatten())

batch = buffer.sample(256)  # has "index" and "priority_weight"
losses = loss(batch)  # applies the weights and writes "td_error"
buffer.update_priority(batch["index"], batch["td_error"].sqrt())

recent, success = td3.RecentMemory(10_000), td3.SuccessMemory(10_000, window=10)
plan = [
    (recent, td3.UpdateSchedule(0.25)),  # one update every four steps
    (success, td3.UpdateSchedule(10, every=20)),  # bursts of ten
]
step = 0
for batch in Collector(env, actor, frames_per_batch=100, total_frames=300):
    recent.extend(batch)
    success.extend(batch)
    start, step = step, step + batch.numel()
    for memory, schedule in plan:
        if len(memory) >= 256 and (updates := schedule.due(start, step)):
            learner.learn(memory, updates)

success = td3.SuccessMemory(10_000)
success.extend(nstep(success.mark(batch)))
