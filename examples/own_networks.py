"""Residual networks for `train`, which then resumes, evaluates and exports them as its own.

    modularl-td3 train HalfCheetah-v5 \\
        --actor examples.own_networks:actor --critic examples.own_networks:critic

Give a function's own arguments in its name: --critic "examples.own_networks:critic(blocks=2)".
"""

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from modularl_td3 import Architecture


class Residual(nn.Module):
    """An embedding, `blocks` pre-norm residual blocks and a linear head."""

    def __init__(self, inputs: int, width: int, blocks: int, outputs: int) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
            )
            for _ in range(blocks)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))

    def forward(self, *vectors: Tensor) -> Tensor:
        hidden = self.embed(torch.cat(vectors, dim=-1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)


class Squashed(nn.Module):
    """Maps a network's outputs into the bounds: actions are in the environment's units."""

    def __init__(self, network: nn.Module, architecture: Architecture) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("low", torch.tensor(architecture.action_low))
        self.register_buffer("high", torch.tensor(architecture.action_high))

    def forward(self, *vectors: Tensor) -> Tensor:
        return torch.lerp(self.low, self.high, (self.network(*vectors).tanh() + 1) / 2)


def actor(architecture: Architecture, width: int = 128, blocks: int = 1) -> TensorDictModule:
    network = Residual(architecture.observation_size, width, blocks, architecture.action_size)
    squashed = Squashed(network, architecture)
    return TensorDictModule(squashed, architecture.observation_keys, ["action"])


def critic(
    architecture: Architecture, width: int = 256, blocks: int = 1, outputs: int = 1
) -> TensorDictModule:
    """`outputs` is for fast-td3, whose critics write a logit for each atom."""
    inputs = architecture.observation_size + architecture.action_size
    keys = [*architecture.observation_keys, "action"]
    return TensorDictModule(Residual(inputs, width, blocks, outputs), keys, ["state_action_value"])
