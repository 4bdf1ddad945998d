import copy

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss
from torchrl.objectives.utils import TargetNetUpdater

from modularl_td3.errors import InputError
from modularl_td3.objectives.soft_update import SoftUpdate
from tests.objectives.parts import Constant, make_loss


@pytest.mark.parametrize(("rate", "moved"), [({}, 1), ({"tau": 0.1}, 20), ({"eps": 0.75}, 50)])
def test_targets_move_only_when_asked(rate, moved):
    critic = Constant(0)
    loss = make_loss([critic])
    critic.value.data += 200
    update, batch = SoftUpdate(loss, **rate), TensorDict()
    assert loss.target_qvalue_network_params["module", "value"] == 0
    loss.double()
    assert update(batch) is batch
    assert loss.target_qvalue_network_params["module", "value"].item() == pytest.approx(moved)


def test_a_pair_of_modules_with_statistics_and_a_tied_layer():
    layer = nn.BatchNorm1d(2)
    online = nn.Sequential(layer, layer)
    target = copy.deepcopy(online)
    online(torch.randn(8, 2))
    layer.bias.data += 8
    update = SoftUpdate(online, target, tau=0.5)
    update.step()
    assert target[0].bias.tolist() == [4, 4]
    assert_close(dict(target.named_buffers()), dict(online.named_buffers()))
    update.init_()
    assert target[0].bias.tolist() == [8, 8]


@pytest.mark.filterwarnings("error::UserWarning")
def test_it_serves_other_losses_as_a_torchrl_updater():
    layer = nn.Linear(1, 2)
    loss = DQNLoss(QValueActor(layer, action_space="categorical"), action_space="categorical")
    update, expected = SoftUpdate(loss, tau=0.5), layer.bias.detach() + 1
    layer.bias.data += 2
    update.load_state_dict(update.state_dict())
    update.step()
    assert isinstance(update, TargetNetUpdater)
    assert_close(loss.target_value_network_params["module", "0", "module", "bias"], expected)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (nn.Linear(1, 1), {"tau": 0.1, "eps": 0.9}, "only one"),
        (nn.Linear(1, 1), {"tau": 2}, "between 0 and 1"),
        (nn.Linear(2, 1), {}, r"'weight' is \(1, 1\) in the online module and \(1, 2\)"),
        (None, {}, "no target parameters"),
    ],
)
def test_refusals(target, options, message):
    with pytest.raises(InputError, match=message):
        SoftUpdate(nn.Linear(1, 1), target, **options)
