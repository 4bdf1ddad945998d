import copy

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl import objectives
from torchrl.modules import MLP, Actor, ValueOperator

from modularl_td3 import InputError
from modularl_td3.objectives.td3_bc import TD3BCLoss
from tests.objectives.parts import Constant


class Sum(Constant):
    def forward(self, observation, action):
        return self.value * action.sum(-1, keepdim=True)


def loss_of(critic, bounds, **options):
    critics = [ValueOperator(critic, in_keys=["observation", "action"])]
    actor = nn.Linear(2, 2)
    nn.init.eye_(actor.weight), nn.init.zeros_(actor.bias)
    return TD3BCLoss(Actor(actor), critics, bounds=tuple(map(torch.tensor, bounds)), **options)


def batch_of(policy, logged):
    return TensorDict(observation=policy, action=logged, batch_size=[len(policy)])


def test_the_actors_loss_by_hand():
    """Q is 30 and -10, and the errors in half-ranges are (1, 0.5) and (0, -1)."""
    loss = loss_of(Sum(10), ([-1.0, -4.0], [1.0, 4.0]), alpha=2)
    value, about = loss.actor_loss(batch_of([[1.0, 2], [0, -1]], [[0.0, 0], [0, 3]]))
    assert about["bc_loss"] == (1 + 0.25 + 0 + 1) / 4
    assert value.item() == pytest.approx(-2 * 10 / 20 + 0.5625)


def test_values_of_zero_and_an_action_without_a_range_give_finite_gradients():
    loss = loss_of(Sum(0), ([-1.0, 3.0], [1.0, 3.0]))
    value, _ = loss.actor_loss(batch_of([[1.0, 3]], [[0.0, 3]]))
    gradients = torch.autograd.grad(value, loss.actor_parameters())
    assert value == 0.5
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_it_is_torchrls_within_unit_bounds():
    actor, critic = Actor(MLP(3, 2)), ValueOperator(MLP(5, 1), in_keys=["observation", "action"])
    theirs = objectives.TD3BCLoss(*copy.deepcopy((actor, critic)), bounds=(-1, 1), alpha=1.5)
    ours = TD3BCLoss(actor, critic, bounds=(-1, 1), alpha=1.5)
    theirs.qvalue_network_params.data.update_(ours.qvalue_network_params.data)
    batch = batch_of(torch.randn(16, 3), torch.rand(16, 2))
    results = []
    for loss in ours, theirs:
        value, about = loss.actor_loss(batch)
        weights = dict(loss.actor_network_params.items(True, True))
        gradients = dict(zip(weights, torch.autograd.grad(value, [*weights.values()]), strict=True))
        results.append((value, about["bc_loss"], about["lmbd"], gradients))
    torch.testing.assert_close(*results)


def test_a_negative_alpha_is_refused():
    with pytest.raises(InputError, match="alpha is -1"):
        loss_of(Sum(1), (-1.0, 1.0), alpha=-1)
