"""The networks of TD7 (Fujimoto et al. 2023, arXiv 2306.02451), from public parts alone.

The first of the actor's `hidden_sizes` is also the width of the embeddings.
"""

from collections.abc import Callable

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torch.nn import functional as F

import modularl_td3 as td3

STATE, PAIR = "state_embedding", "pair_embedding"


def make_td7_actor(architecture: td3.Architecture) -> TensorDictSequential:
    """Build the state encoder, and after it the policy that reads its "state_embedding".

    The policy uses the architecture's `activation`; TD7's encoders and critics always use ELU.

    >>> env = td3.make_env("Pendulum-v1", num_envs=2)
    >>> make_td7_actor(td3.Architecture.from_env(env))(env.reset())["action"].shape
    torch.Size([2, 1])
    """
    architecture = architecture.for_actor()
    keys = architecture.input_keys
    return TensorDictSequential(
        TensorDictModule(StateEncoder(architecture), keys, [STATE]),
        TensorDictModule(Policy(architecture), [STATE, *keys], ["action"]),
        selected_out_keys=["action"],
    )


def make_td7_encoder(architecture: td3.Architecture) -> TensorDictModule:
    """Build the encoder from "state_embedding" and "action" to "pair_embedding"."""
    return TensorDictModule(PairEncoder(architecture), [STATE, "action"], [PAIR])


def make_td7_critic(
    architecture: td3.Architecture, embedding_size: int | None = None
) -> TensorDictModule:
    """Build a critic that reads both embeddings. Give their size if the actor's widths differ."""
    architecture = architecture.for_critic()
    critic = Critic(architecture, embedding_size or architecture.hidden_sizes[0])
    keys = [PAIR, STATE, "action", *architecture.input_keys]
    return TensorDictModule(critic, keys, ["state_action_value"])


def avg_l1_norm(features: Tensor) -> Tensor:
    return features / features.abs().mean(-1, keepdim=True).clamp(min=1e-8)


class Layers(nn.Module):
    def __init__(
        self,
        inputs: int,
        architecture: td3.Architecture,
        outputs: int,
        activation: Callable = F.elu,
    ) -> None:
        super().__init__()
        for option in "dense", "layer_norm", "batch_norm", "balance_action", "recurrent":
            if getattr(architecture, option):
                raise td3.InputError(f"TD7's networks have no {option}. Leave it out.")
        sizes, self.activation = architecture.hidden_sizes, activation
        self.hidden = nn.ModuleList(map(nn.Linear, (inputs, *sizes), sizes))
        self.output = nn.Linear(sizes[-1], outputs)

    def forward(self, *parts: Tensor) -> Tensor:
        hidden = torch.cat(parts, dim=-1)
        for layer in self.hidden:
            hidden = self.activation(layer(hidden))
        return self.output(hidden)


class StateEncoder(nn.Module):
    def __init__(self, architecture: td3.Architecture) -> None:
        super().__init__()
        # The loss holds this encoder fixed, and would so freeze whatever shared its layers.
        self.observe = td3.ObservationInput(architecture, shareable=False)
        self.layers = Layers(self.observe.size, architecture, _width(architecture))

    def forward(self, *observations: Tensor) -> Tensor:
        return avg_l1_norm(self.layers(self.observe(*observations)))


class PairEncoder(nn.Module):
    def __init__(self, architecture: td3.Architecture) -> None:
        super().__init__()
        width = _width(architecture)
        self.to_unit = td3.ActionInput(architecture)
        self.layers = Layers(width + architecture.action_size, architecture, width)

    def forward(self, state_embedding: Tensor, action: Tensor) -> Tensor:
        return self.layers(state_embedding, self.to_unit(action))


class Policy(nn.Module):
    def __init__(self, architecture: td3.Architecture) -> None:
        super().__init__()
        width, activation = _width(architecture), getattr(F, architecture.activation)
        self.observe = td3.ObservationInput(architecture)
        self.raw = nn.Linear(self.observe.size, width)
        self.layers = Layers(2 * width, architecture, architecture.action_size, activation)
        self.to_action = td3.ActionOutput(architecture)

    def forward(self, state_embedding: Tensor, *observations: Tensor) -> Tensor:
        raw = avg_l1_norm(self.raw(self.observe(*observations)))
        return self.to_action(self.layers(raw, state_embedding).to(self.raw.weight.dtype))


class Critic(nn.Module):
    def __init__(self, architecture: td3.Architecture, embedding_size: int) -> None:
        super().__init__()
        width = _width(architecture)
        self.observe = td3.ObservationInput(architecture)
        self.to_unit = td3.ActionInput(architecture)
        self.raw = nn.Linear(self.observe.size + architecture.action_size, width)
        self.layers = Layers(width + 2 * embedding_size, architecture, 1)

    def forward(self, pair: Tensor, state: Tensor, action: Tensor, *observations: Tensor) -> Tensor:
        raw = torch.cat([self.observe(*observations), self.to_unit(action)], dim=-1)
        return self.layers(avg_l1_norm(self.raw(raw)), pair, state)


def _width(architecture: td3.Architecture) -> int:
    if not architecture.hidden_sizes:
        raise td3.InputError("TD7's networks need a hidden layer. Give hidden_sizes a width.")
    return architecture.hidden_sizes[0]
