"""An encoder that the actor and the critics share."""

import copy

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

from modularl_td3 import InputError, SoftUpdate, TD3Learner, TD3Loss
from tests.learners.test_td3 import CLOSE, is_compiled, update_alike
from tests.objectives.parts import with_targets
from tests.reference_td3 import HIGH, LOW, Actor, Critic, make_batch, wrap

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*compiler")


class Behind(nn.Module):
    def __init__(self, layers, head):
        super().__init__()
        self.layers, self.head = nn.ModuleList(layers), head

    def forward(self, observation, *action):
        for layer in self.layers:
            observation = layer(observation)
        return self.head(observation, *action)


def inside(layers, actor, critics):
    return wrap(Behind(layers, actor), [Behind(layers, critic) for critic in critics])


def in_sequence(layers, actor, critics):
    encoder = TensorDictModule(nn.Sequential(*layers), ["observation"], ["features"])
    keys = ["features", "action"], ["state_action_value"]
    return TensorDictSequential(encoder, TensorDictModule(actor, ["features"], ["action"])), [
        TensorDictSequential(encoder, TensorDictModule(critic, *keys)) for critic in critics
    ]


def with_one_critic(layers, actor, critics):
    actor, critics = in_sequence(layers, actor, critics)
    return actor, critics[0]


WIRINGS = [inside, in_sequence, with_one_critic]


def build(wiring, **options):
    torch.manual_seed(0)
    layers = [nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)]
    heads = Actor(), [Critic(), Critic()]
    loss = TD3Loss(*wiring(layers, *heads), bounds=(LOW, HIGH), policy_noise=0, **options)
    return with_targets(loss), nn.Sequential(*layers), *heads


@pytest.mark.parametrize("wiring", WIRINGS[1:])
def test_the_encoder_runs_once_for_each_input(wiring):
    loss, encoder, *_ = build(wiring, shared_learns_from="critics")
    calls, batch = [], make_batch()
    encoder[2].register_forward_hook(lambda *_: calls.append(None))
    counts = []
    for method in loss.value_loss, loss.actor_loss, loss:
        calls.clear()
        method(batch)
        counts.append(len(calls))
    assert counts == [2, 1, 2]


def test_a_layer_inside_the_networks_runs_once_even_if_the_next_works_in_place():
    layer, calls, batch = nn.Linear(3, 3), [], make_batch()
    layer.register_forward_hook(lambda *_: calls.append(None))
    critics = [Behind([layer, nn.ELU(inplace=True)], Critic()) for _ in range(2)]
    loss = with_targets(TD3Loss(*wrap(Behind([layer], Actor()), critics), bounds=(LOW, HIGH)))
    found = loss.value_loss(batch)[1]["pred_value"]
    assert len(calls) == 2
    assert_close(found[1], critics[1](batch["observation"], batch["action"]).flatten())


@pytest.mark.parametrize("wiring", WIRINGS[:2])
@pytest.mark.parametrize("side", ["both", "actor", "critics"])
def test_each_loss_gives_the_encoder_its_gradient_or_none(side, wiring):
    loss, encoder, actor, critics = build(wiring, shared_learns_from=side, gamma=0.5)
    batch, weight = make_batch(), encoder[0].weight
    features, after = encoder(batch["observation"]), encoder(batch["next", "observation"])
    future = torch.minimum(*(critic(after, actor(after)) for critic in critics)).detach()
    y = batch["next", "reward"] + 0.5 * ~batch["next", "terminated"] * future
    by_hand = {
        "critics": sum(
            (critic(features, batch["action"]) - y).square().mean() for critic in critics
        ),
        "actor": -critics[0](features.detach(), actor(features)).mean(),
    }
    losses = loss(batch)
    for name, key in ("critics", "loss_qvalue"), ("actor", "loss_actor"):
        assert_close(losses[key], by_hand[name])
        (found,) = torch.autograd.grad(losses[key], weight, allow_unused=True)
        (expected,) = torch.autograd.grad(by_hand[name], weight, retain_graph=True)
        assert_close(found, expected if side in ("both", name) else None)
    assert (weight in set(loss.actor_parameters())) == (side != "critics")
    assert (weight in set(loss.critic_parameters())) == (side != "actor")


def test_the_targets_use_the_target_encoder():
    loss, encoder, actor, critics = build(in_sequence)
    old, batch = copy.deepcopy(encoder), make_batch()
    encoder[2].bias.data += 1
    after = old(batch["next", "observation"])
    expected = torch.minimum(*(critic(after, actor(after)) for critic in critics)).flatten()
    assert_close(loss.value_loss(batch)[1]["next_state_value"], expected)
    SoftUpdate(loss, tau=1).step()
    assert not torch.allclose(loss.value_loss(batch)[1]["next_state_value"], expected)


def test_a_shared_weight_is_one_tensor_in_both_sets_of_parameters():
    """TorchRL gives each critic a copy instead, unless separate_losses is set."""
    loss, encoder, *_ = build(in_sequence)
    loss.actor_loss(make_batch())[0].backward()
    reached = {w for w in loss.qvalue_network_params.values(True, True) if w.grad is not None}
    assert reached == set(encoder.parameters())


@pytest.mark.compiles
def test_it_compiles():
    losses = [build(in_sequence, shared_learns_from="critics")[0] for _ in range(2)]
    eager, compiled = TD3Learner(losses[0], compile=False), TD3Learner(losses[1])
    update_alike(eager, compiled, times=4)
    assert is_compiled(compiled)
    assert_close(compiled.state_dict(), eager.state_dict(), **CLOSE)


def test_two_ways_of_choosing_must_agree():
    with pytest.raises(InputError, match="Leave separate_losses out"):
        build(inside, separate_losses=True, shared_learns_from="critics")


def test_passes_that_are_called_one_by_one_share_the_encoder_until_it_changes():
    loss, encoder, *_ = build(in_sequence)
    calls, batch = [], make_batch()
    encoder[2].register_forward_hook(lambda *_: calls.append(None))
    loss.frozen_q_values(loss.act(batch))
    loss.target_q_values(loss.smooth_action(loss.target_act(batch)))
    assert len(calls) == 2
    pair = loss.act(batch)
    with torch.no_grad():
        encoder[2].bias.add_(1)
    assert_close(loss.frozen_q_values(pair), loss.frozen_q_values(pair.clone()))
