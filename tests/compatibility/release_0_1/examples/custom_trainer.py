"""The loss in a loop of your own, with PyTorch's optimisers and TorchRL's networks."""

import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import MLP, Actor, TanhModule, ValueOperator

from modularl_td3 import GaussianNoise, SoftUpdate, TD3Loss, make_env

WARMUP_STEPS = 1000


def mlp(inputs: int) -> MLP:
    return MLP(inputs, 1, num_cells=[64, 64], activation_class=nn.ReLU)


def main(steps: int = 10_000) -> float:
    torch.manual_seed(0)
    env = make_env("Pendulum-v1", seed=0)
    actor = TensorDictSequential(Actor(mlp(3)), TanhModule(["action"], low=-2, high=2))
    critics = [ValueOperator(mlp(4), in_keys=["observation", "action"]) for _ in range(2)]
    explore = TensorDictSequential(actor, GaussianNoise(env.action_spec))

    loss = TD3Loss(actor, critics, action_spec=env.action_spec, gamma=0.98)
    targets = SoftUpdate(loss, tau=0.005)
    actor_adam = torch.optim.Adam(loss.actor_parameters(), lr=1e-3)
    critic_adam = torch.optim.Adam(loss.critic_parameters(), lr=1e-3)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(steps), batch_size=128)

    state = env.reset()
    for step in range(1, steps + 1):
        with torch.no_grad():
            state = explore(state) if step > WARMUP_STEPS else env.rand_action(state)
        transition, state = env.step_and_maybe_reset(state)
        buffer.extend(transition)
        if step <= WARMUP_STEPS:
            continue

        batch = buffer.sample()
        loss.zero_grad()
        loss.value_loss(batch)[0].backward()
        critic_adam.step()
        if step % 2 == 0:
            loss.actor_loss(batch)[0].backward()
            actor_adam.step()
            targets.step()

    episodes = make_env("Pendulum-v1", num_envs=20, seed=1).rollout(200, actor)
    return episodes["next", "reward"].sum(dim=1).mean().item()


if __name__ == "__main__":
    print(f"Mean return {main():.0f}")
