import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.modules import Actor, ValueOperator

from modularl_td3 import ReBRACLoss
from tests.objectives.parts import with_targets


class Linear(nn.Linear):
    def __init__(self, *weights):
        super().__init__(len(weights), 1, bias=False)
        self.weight.data.copy_(torch.tensor([weights]))

    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1))


def test_both_losses_are_as_worked_out_by_hand():
    """π(s) = s within ±2, Q₁ = s + a and Q₂ = 2s + a."""
    critics = [ValueOperator(Linear(w, 1.0), in_keys=["observation", "action"]) for w in (1.0, 2.0)]
    options = {"gamma": 0.5, "policy_noise": 0, "actor_penalty": 4, "critic_penalty": 8}
    loss = with_targets(ReBRACLoss(Actor(Linear(1.0)), critics, bounds=(-2, 2), **options))
    ones = torch.ones(2, 1)
    after = {"observation": 2 * ones, "action": ones, "reward": ones, "terminated": ones < 0}
    after["has_action"] = torch.tensor([[True], [False]])
    batch = TensorDict(observation=ones, action=0 * ones, next=after, batch_size=[2])
    # min Q' is 4, and the next action is half of a half-range from the logged one.
    assert loss.value_loss(batch)[1]["target_value"].tolist() == [1 + (4 - 8 / 4) / 2, 1 + 4 / 2]
    value, _ = loss.actor_loss(batch)
    assert value.item() == pytest.approx(4 / 4 - 2 / 2)
    assert torch.autograd.grad(value, loss.actor_parameters())[0].item() == 4 / 2 - 1 / 2
