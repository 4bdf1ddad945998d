"""A program written for TorchRL's TD3Loss runs on ours."""

import copy

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl import objectives
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.modules import MultiAgentMLP
from torchrl.objectives import HardUpdate, ValueEstimators

from modularl_td3.errors import InputError
from modularl_td3.objectives.td3 import TD3Loss
from tests.objectives.parts import make_loss, same_noise, with_targets
from tests.reference_td3 import HIGH, LOW, Actor, Critic, make_batch, make_networks, wrap


def both(**options):
    """With a half-range of 1 and one loss function, the two coincide."""
    networks = wrap(*make_networks())
    options = {"bounds": (0.0, 2.0), "loss_function": "smooth_l1", **options}
    kinds = TD3Loss, objectives.TD3Loss
    return [with_targets(kind(*copy.deepcopy(networks), **options)) for kind in kinds]


def assert_agree(ours, theirs, batch):
    batches = batch.clone(), batch.clone()
    found, expected = same_noise(ours, batches[0]), same_noise(theirs, batches[1])
    expected["state_action_value_actor"] = expected["state_action_value_actor"][:1]
    assert_close(found.to_dict(), expected.to_dict())
    assert_close(batches[0].to_dict(), batches[1].to_dict())


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, "auto"])
def test_outputs_agree(reduction, weighted):
    batch = make_batch().set("priority_weight", torch.rand(12))
    batch["collector", "mask"] = torch.rand(12, 1) < 0.8
    assert_agree(*both(reduction=reduction, use_prioritized_weights=weighted), batch)


@pytest.mark.parametrize("name", ["TD0", "TD1", "TDLambda"])
def test_value_estimators_agree(name):
    losses = both()
    for loss in losses:
        loss.make_value_estimator(ValueEstimators[name], gamma=0.8)
    assert_agree(*losses, make_batch(3, 5))


def test_done_stands_in_for_terminated():
    assert_agree(*both(), make_batch().exclude(("next", "terminated")))


def test_a_new_estimator_keeps_the_discount():
    loss = make_loss([Critic()], gamma=0.5).make_value_estimator(ValueEstimators.TDLambda)
    assert loss.value_estimator.gamma == 0.5


@pytest.mark.parametrize(
    "make_updater",
    [
        lambda loss: objectives.SoftUpdate(loss, tau=0.3),
        lambda loss: HardUpdate(loss, value_network_update_interval=2),
    ],
)
@pytest.mark.parametrize("delays", [{}, {"delay_actor": False}, {"delay_qvalue": False}])
def test_training_with_torchrl_updaters_agrees(make_updater, delays):
    losses, batch = both(policy_noise=0.4, noise_clip=0.3, **delays), make_batch()
    for loss in losses:
        updater, sgd = make_updater(loss), torch.optim.SGD(loss.parameters(), lr=0.05)
        torch.manual_seed(1)
        for _ in range(3):
            out = loss(batch)
            sgd.zero_grad()
            (out["loss_actor"] + out["loss_qvalue"]).backward()
            sgd.step()
            updater.step()
    assert_close(losses[0].state_dict(), losses[1].state_dict())


def test_checkpoints_pass_both_ways():
    (ours, _), (_, theirs), batch = both(), both(), make_batch()
    theirs.make_value_estimator(gamma=0.7)
    ours.load_state_dict(theirs.state_dict())
    assert_agree(ours, theirs, batch)
    theirs.load_state_dict(both()[0].state_dict())
    assert theirs.value_estimator.gamma == torch.tensor(0.99)


def test_keyword_calls():
    batch = make_batch().exclude(("next", "truncated"))
    tensors = batch.flatten_keys("_").to_dict()
    ours, theirs = both()
    assert set(ours.in_keys) == set(theirs.in_keys)
    assert ours.out_keys == theirs.out_keys
    assert len(ours(**tensors)) == 6
    for loss in ours, theirs:
        loss.select_out_keys("loss_actor", "loss_qvalue")
    assert_close(same_noise(lambda: ours(**tensors)), same_noise(lambda: theirs(**tensors)))


def test_nested_keys():
    actor, critics = make_networks()
    plain, batch = make_loss(copy.deepcopy(critics), copy.deepcopy(actor)), make_batch()
    state, action, value = ("robot", "state"), ("robot", "torque"), ("robot", "q")
    loss = TD3Loss(
        TensorDictModule(actor, [state], [action]),
        [TensorDictModule(critic, [state, action], [value]) for critic in critics],
        action_spec=Composite({action: Bounded(LOW, HIGH)}),
    )
    nested = batch.clone().rename_key_("action", action).rename_key_("observation", state)
    for old, new in ("observation", state), ("reward", "gain"), ("terminated", ("end", "hard")):
        nested["next"].rename_key_(old, new)

    with pytest.raises(InputError, match=r"set_keys\(state_action_value"):
        with_targets(loss)(nested)
    loss.set_keys(state_action_value=value, reward="gain", terminated=("end", "hard"))
    with pytest.raises(InputError, match=r"set_keys\(action"):
        loss(nested)
    loss.set_keys(action=action, priority=("robot", "surprise"))
    assert (same_noise(loss, nested) == same_noise(plain, batch)).all()
    assert_close(nested["robot", "surprise"], batch["td_error"])


def test_multi_agent_networks_use_their_targets():
    def network(inputs, outputs, *in_keys, out):
        options = {"n_agents": 4, "centralized": False, "share_params": False, "num_cells": [8]}
        return TensorDictModule(MultiAgentMLP(inputs, outputs, **options), [*in_keys], [out])

    actor = network(3, 2, "observation", out="action")
    critics = [network(3, 1, "observation", out="state_action_value") for _ in range(2)]
    loss, batch = with_targets(TD3Loss(actor, critics, bounds=(-1, 1))), make_batch(6, 4)
    batch.batch_size = [6]
    loss.target_qvalue_network_params.data.zero_()
    out = loss(batch)
    out["loss_qvalue"].backward()
    assert_close(out["target_value"], batch["next", "reward"].squeeze(-1))
    assert all(p.grad.any() for critic in critics for p in critic.parameters())


def test_a_lazy_actor():
    loss = make_loss([Critic(), Critic()], nn.LazyLinear(2))
    loss(make_batch())
    key = "module", "weight"
    assert_close(loss.target_actor_network_params[key], loss.actor_network_params[key])


def test_resetting_parameters_uses_each_layers_own_scale():
    critics = [Critic(), Critic()]
    loss, key = make_loss(critics), ("module", "net", "0", "weight")
    loss.qvalue_network_params.data.zero_()
    loss.reset_parameters_recursive()
    assert 0.9 / 5**0.5 < critics[1].net[0].weight.abs().max() <= 1 / 5**0.5
    assert_close(loss.target_qvalue_network_params[key][1], critics[1].net[0].weight)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bounds": None}, ValueError, "but not both or none"),
        ({"action_spec": Bounded(-1, 1, (2,))}, ValueError, "but not both or none"),
        ({"bounds": None, "action_spec": Unbounded(2)}, ValueError, "not of type Bounded"),
        ({"bounds": (1, -1)}, ValueError, "low bound"),
        ({"bounds": (0, [1, torch.inf])}, InputError, "dimension 1"),
        ({"priority_key": "p"}, RuntimeError, "set_keys"),
        ({"num_qvalue_nets": 3}, RuntimeError, "must match the length"),
        ({"loss_function": "l3"}, NotImplementedError, "Did you mean"),
        ({"reduction": "avg"}, NotImplementedError, "reduction is 'avg'"),
        ({"gamma": 1.5}, InputError, "gamma is 1.5"),
        ({"policy_noise": -1}, InputError, "sigma is -1"),
        ({"target_noise": nn.Identity(), "noise_clip": 1}, InputError, "noise_clip"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        TD3Loss(*wrap(*make_networks()), **{"bounds": (-1, 1), **options})


def test_other_refusals():
    loss = make_loss([Critic()])
    with pytest.raises(NotImplementedError, match="GAE"):
        loss.make_value_estimator(ValueEstimators.GAE)
    with pytest.raises(ValueError, match="not an accepted"):
        loss.set_keys(actoin="a")
    with pytest.raises(InputError, match="TensorDictModule"):
        TD3Loss(Actor(), Critic(), bounds=(-1, 1))
    with pytest.raises(InputError, match="at least one"):
        make_loss([])
    with pytest.raises(InputError, match="lazy"):
        make_loss([Critic(nn.LazyLinear(16))])
