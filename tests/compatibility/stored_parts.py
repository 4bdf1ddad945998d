"""The programs that stored the states in `stored_runs/*/parts`."""

import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.objectives import DDPGLoss

import modularl_td3 as td3
from modularl_td3 import TD3Learner, TD3Loss
from modularl_td3.agents import TD3
from tests.reference_td3 import HIGH, LOW, Actor, Critic, make_batch, make_networks, wrap


def frozen_first_layers():
    actor, critics = make_networks()
    for network in actor, *critics:
        network.net[0].requires_grad_(False)
    return TD3Learner(TD3Loss(*wrap(actor, critics), bounds=(LOW, HIGH)), lr=1e-2, compile=False)


def shared_layer():
    trunk = nn.Linear(16, 16)
    loss = TD3Loss(*wrap(Actor(trunk), [Critic(trunk), Critic(trunk)]), bounds=(LOW, HIGH))
    return TD3Learner(loss, lr=1e-2, compile=False)


def own_optimizers():
    loss = TD3Loss(*wrap(*make_networks()), bounds=(LOW, HIGH))
    optimizers = (
        torch.optim.RMSprop(loss.actor_parameters(), lr=1e-2),
        torch.optim.Adam(loss.critic_parameters(), lr=1e-2),
    )
    return TD3Learner(loss, optimizers=optimizers, compile=False)


def copied_critic():
    actor, critics = wrap(*make_networks())
    loss = td3.ModernTD3Loss(actor, critics[0], num_qvalue_nets=3, bounds=(LOW, HIGH))
    sides = loss.actor_parameters(), loss.critic_parameters()
    optimizers = tuple(torch.optim.SGD(side, lr=1e-2, momentum=0.9) for side in sides)
    halving = torch.optim.lr_scheduler.StepLR(optimizers[1], step_size=2, gamma=0.5)
    return TD3Learner(loss, optimizers=optimizers, schedulers=(None, halving), compile=False)


def torchrls_loss():
    actor, critics = wrap(*make_networks())
    return td3.Learner(DDPGLoss(actor, critics[0]), lr=1e-2, compile=False)


LEARNERS = {
    "frozen-and-pruned": frozen_first_layers,
    "shared-layer": shared_layer,
    "own-optimizers": own_optimizers,
    "copied-critic": copied_critic,
    "torchrl-loss": torchrls_loss,
}


def go_on(learner, seed):
    """Return the sum of each weight's magnitudes after three more updates."""
    torch.manual_seed(seed)
    for _ in range(3):
        learner.update(make_batch())
    return [weight.abs().sum().item() for weight in learner.loss.parameters()]


class PlainActor(Actor):
    low_action, high_action = LOW, HIGH
    get_action = Actor.forward


def make_agent():
    actor, critics = PlainActor(), nn.ModuleList([Critic(), Critic()])
    optimizers = [torch.optim.Adam(part.parameters(), lr=1e-2) for part in (actor, critics)]
    return TD3(actor, *critics, *optimizers, TensorDictReplayBuffer(storage=LazyTensorStorage(99)))


def agent_goes_on(agent, seed):
    torch.manual_seed(seed)
    for _ in range(3):
        state = torch.randn(4, 3)
        agent.observe(state, agent.act_train(state), torch.ones(4), state + 1, torch.zeros(4))
    networks = nn.ModuleList([agent.actor, agent.qf1, agent.qf2, agent.target_actor])
    return [weight.abs().sum().item() for weight in networks.parameters()]


NOISES = {"ou-collector": td3.OUNoise, "episode-noise-collector": td3.EpisodeNoise}


def make_collector(noise):
    env = td3.make_env("Pendulum-v1", num_envs=2, seed=0, env_kwargs={"max_episode_steps": 7})
    shape = td3.Architecture.from_env(env, hidden_sizes=(8,), history=3, history_size=8)
    modules = td3.HistoryWindow(shape), td3.make_actor(shape), noise(env.action_spec)
    policy = TensorDictSequential(*modules)
    return td3.DeviceCollector(env, policy, frames_per_batch=10, compile=False)


def collector_goes_on(collector, seed):
    torch.manual_seed(seed)
    return collector.next()["action"].flatten().tolist()
