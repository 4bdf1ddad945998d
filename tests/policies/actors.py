"""Actors as a user would write them."""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import MLP, GRUModule, ProbabilisticActor, TanhNormal


class Join(nn.Module):
    def __init__(self, architecture):
        super().__init__()
        self.architecture = architecture

    def forward(self, *inputs):
        if self.architecture.history:
            return inputs[0].flatten(-2)
        return self.architecture.flatten(inputs, torch.float32)


def encoder(architecture):
    return TensorDictModule(Join(architecture), architecture.input_keys, ["features"])


def sequential(architecture):
    head = MLP(out_features=architecture.action_size, num_cells=[8], dropout=0.5)  # lazy, too
    return TensorDictSequential(
        encoder(architecture), TensorDictModule(head, ["features"], ["action"])
    )


def probabilistic(architecture):
    head = nn.Sequential(nn.LazyLinear(2 * architecture.action_size), NormalParamExtractor())
    low, high = torch.tensor(architecture.action_low), torch.tensor(architecture.action_high)
    return ProbabilisticActor(
        TensorDictSequential(
            encoder(architecture), TensorDictModule(head, ["features"], ["loc", "scale"])
        ),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": low, "high": high},
        return_log_prob=True,
    )


def recurrent(architecture):
    memory = GRUModule(architecture.observation_size, 4, in_key="features", out_key="features")
    head = TensorDictModule(nn.Linear(4, architecture.action_size), ["features"], ["action"])
    return TensorDictSequential(encoder(architecture), memory, head)
