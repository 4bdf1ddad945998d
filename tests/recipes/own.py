"""A user's recipe and parts, which a new process can import."""

import torch
from tensordict.nn import TensorDictModule
from torch import nn

import modularl_td3 as td3


def actor(architecture, width=5):
    layers = nn.Linear(architecture.observation_size, width), nn.Dropout(0.1), nn.Tanh()
    network = nn.Sequential(*layers, nn.Linear(width, architecture.action_size), nn.Tanh())
    return TensorDictModule(network, architecture.observation_keys, ["action"])


class Joined(nn.Linear):
    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1))


def critic(architecture, outputs=1):
    network = Joined(architecture.observation_size + architecture.action_size, outputs)
    keys = [*architecture.observation_keys, "action"]
    return TensorDictModule(network, keys, ["state_action_value"])


class Reporting(td3.TD3Loss):
    """Reports `weight` under `name`, from its `after`-th actor update on."""

    def __init__(self, *networks, weight=0.5, name="bc", after=0, **options):
        super().__init__(*networks, **options)
        self.weight, self.name, self.after = weight, name, after

    def actor_loss(self, tensordict):
        loss, about = super().actor_loss(tensordict)
        if self.after:
            self.after -= 1
            return loss, about
        return self.weight * loss, about | {self.name: torch.full_like(loss, self.weight)}


class Weighted(td3.TD3Recipe):
    weight: float = td3.setting(0.5, "100% of the actor's loss is scaled by it", most=1)

    loss = Reporting
    actor = actor
    num_critics = 3

    def loss_arguments(self):
        return super().loss_arguments() | {"weight": self.weight}
