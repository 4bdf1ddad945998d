import torch
from tensordict import TensorDict
from torchrl.modules import MLP, Actor, ValueOperator

from modularl_td3 import SoftUpdate, TD3Loss

actor = Actor(MLP(3, 1, activate_last_layer=True))  # ends in tanh
critics = [ValueOperator(MLP(4, 1), in_keys=["observation", "action"]) for _ in range(2)]
loss = TD3Loss(actor, critics, bounds=(-1, 1), gamma=0.99)
targets = SoftUpdate(loss, tau=0.005)
actor_adam = torch.optim.Adam(loss.actor_parameters(), lr=3e-4)
critic_adam = torch.optim.Adam(loss.critic_parameters(), lr=3e-4)

state, ones = torch.randn(256, 3), torch.ones(256, 1)  # in place of a replay buffer's sample
after = {"observation": state + 1, "reward": ones, "terminated": ones.bool()}
batch = TensorDict(observation=state, action=ones, next=after, batch_size=[256])

for update in range(1, 11):
    loss.zero_grad()
    loss.value_loss(batch)[0].backward()
    critic_adam.step()
    if update % 2 == 0:
        loss.actor_loss(batch)[0].backward()
        actor_adam.step()
        targets.step()
