"""The programs that stored the learners' and the agent's states in `stored_runs/*/parts`."""

import torch
from torch import nn
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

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


LEARNERS = {
    "frozen-and-pruned": frozen_first_layers,
    "shared-layer": shared_layer,
    "own-optimizers": own_optimizers,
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
