import torch
import modularl_td3 as td3

env = td3.make_env("Pendulum-v1", num_envs=8)
sizes = td3.Architecture.from_env(env)
loss = td3.TD3Loss(td3.make_actor(sizes), td3.make_critic(sizes), action_spec=env.action_spec)
adam, targets = torch.optim.Adam(loss.parameters(), lr=3e-4), td3.SoftUpdate(loss, tau=0.005)
for _ in range(10):
    losses = loss(env.rollout(32).flatten())  # or a sample from your replay buffer
    adam.zero_grad()
    (losses["loss_qvalue"] + losses["loss_actor"]).backward()
    adam.step()
    targets.step()
