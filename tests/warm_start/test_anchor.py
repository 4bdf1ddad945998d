import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import Entry
from modularl_td3.warm_start.anchor import Anchor

BOUNDS = {"action_shape": (1,), "action_low": (0,), "action_high": (8,)}
SPACES = Architecture(observations=(Entry("observation", (1,)),), **BOUNDS)


@pytest.mark.parametrize("slope", [1e-3, 1e3])
@pytest.mark.parametrize(("updates", "left"), [(0, -1), (10, 0), (20, 0.5), (80, 1)])
def test_it_balances_any_loss_at_a_radius_that_doubles(slope, updates, left):
    """The action has moved by 0.04 half-ranges. `left` is the share of the loss's gradient."""
    actor = TensorDictModule(nn.Linear(1, 1), ["observation"], ["action"])
    Anchor(actor, SPACES, updates=10).loosen(updates)
    actor.module.bias.data += 0.16
    action = actor(TensorDict(observation=torch.zeros(5, 1), batch_size=[5]))["action"]
    (-slope * action.mean()).backward()
    assert actor.module.bias.grad.item() / -slope == pytest.approx(left, abs=1e-4)
