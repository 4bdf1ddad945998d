import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from modularl_td3.errors import InputError
from modularl_td3.objectives.soft_update import SoftUpdate
from modularl_td3.objectives.td3 import TD3Loss
from tests.objectives.parts import Constant, make_loss, outcomes, with_targets
from tests.reference_td3 import (
    HIGH,
    LOW,
    Actor,
    Critic,
    make_batch,
    make_networks,
    wrap,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def values(critics, batch):
    return torch.stack([q(batch["observation"], batch["action"]).flatten() for q in critics])


def assert_learns(loss, critics, weights, batch):
    """A step on `weights` changes every critic, and the loss sees the same critics."""
    before, sgd = values(critics, batch), torch.optim.SGD(weights, lr=0.1)
    loss.value_loss(batch)[0].backward()
    sgd.step()
    after = values(critics, batch)
    assert (after != before).any(1).all()
    assert_close(loss.value_loss(batch)[1]["pred_value"], after)


def sharing_critics():
    trunk = nn.Linear(16, 16)
    return [Critic(trunk), Critic(trunk)]


def tied_critic():
    layer = nn.Linear(16, 16)
    return Critic(layer, layer)


ENSEMBLES = {
    "alike": lambda: [Critic(), Critic()],
    "other activation": lambda: [Critic(nn.Tanh()), Critic(nn.Sigmoid())],
    "other setting": lambda: [Critic(nn.Softplus(1)), Critic(nn.Softplus(5))],
    "other shape": lambda: [Critic(), Critic(nn.Linear(16, 16))],
    "shared layer": sharing_critics,
    "tied layer": lambda: [tied_critic(), tied_critic()],
}
WEIGHTS = {
    "critics": lambda loss, critics: nn.ModuleList(critics).parameters(),
    "loss": lambda loss, critics: loss.parameters(),
    "params": lambda loss, critics: set(loss.qvalue_network_params.values(True, True)),
}


@pytest.mark.parametrize("ensemble", ENSEMBLES)
@pytest.mark.parametrize("weights", WEIGHTS)
def test_the_listed_critics_learn(ensemble, weights):
    critics = ENSEMBLES[ensemble]()
    loss = make_loss(critics)
    assert_learns(loss, critics, list(WEIGHTS[weights](loss, critics)), make_batch())


def test_alike_critics_run_in_one_pass(monkeypatch):
    calls, forward = [], Critic.forward
    monkeypatch.setattr(Critic, "forward", lambda *inputs: calls.append(1) or forward(*inputs))
    make_loss([Critic() for _ in range(5)]).value_loss(make_batch())
    assert len(calls) == 2


def test_gradients_accumulate_once():
    critics = [Constant(1), Constant(1)]
    loss, batch = make_loss(critics, gamma=0), make_batch()
    batch["next", "reward"].zero_()
    for _ in range(2):
        loss.value_loss(batch)[0].backward()
    assert_close(loss.critic_parameters()[0].grad, torch.full((2, 1), 4.0))
    assert_close(critics[1].value.grad, torch.tensor([4.0]))


def test_an_earlier_optimiser_survives_casting_and_loading():
    critics, batch = [Critic(), Critic()], make_batch()
    weights = list(nn.ModuleList(critics).parameters())
    loss, other = make_loss(critics).double(), [Critic(), Critic()]
    batch = batch.apply(lambda t: t.double() if t.is_floating_point() else t)
    for assign in False, True:
        loss.load_state_dict(make_loss(other).double().state_dict(), assign=assign)
        assert_close(values(critics, batch), values(other, batch))
        assert_learns(loss, critics, weights, batch)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("ensemble", ["alike", "shared layer"])
def test_a_copy_of_the_loss_owns_its_networks(duplicate, ensemble):
    actor, critics, batch = Actor(), ENSEMBLES[ensemble](), make_batch()
    loss, before = make_loss(critics, actor), values(critics, batch)
    twin, twin_actor, twin_critics = duplicate((loss, actor, critics))
    assert_learns(twin, twin_critics, twin.critic_parameters(), batch)
    assert_close(values(critics, batch), before)
    assert len(twin.critic_parameters()) == len(loss.critic_parameters())
    assert twin_actor.net[0].weight is twin.actor_parameters()[0]


def test_a_critic_that_was_moved_there_and_back_or_joined_a_second_loss_still_learns():
    critics = [Critic(), Critic()]
    loss = make_loss(critics)
    critics[1].double().float()
    assert_learns(loss, critics, loss.critic_parameters(), make_batch())
    for one in make_loss(critics), loss:
        assert_learns(one, critics, one.critic_parameters(), make_batch())


def test_a_critic_that_was_moved_alone_is_named():
    critics = [Critic(), Critic()]
    loss = make_loss(critics)
    critics[1].double()
    with pytest.raises(InputError, match=r"of critic 1 is .*float64.*loss\.to"):
        loss.value_loss(make_batch())


def test_a_setting_of_one_critic_counts_although_they_were_alike():
    critics, batch = [Critic(nn.Softplus()), Critic(nn.Softplus())], make_batch()
    loss = make_loss(critics)
    loss.value_loss(batch)
    critics[1].net[1].beta = 9
    assert_close(loss.value_loss(batch)[1]["pred_value"], values(critics, batch))


def test_copies_of_one_critic_keep_its_initialisation():
    critic = Critic(nn.Linear(16, 16).requires_grad_(False))
    nn.init.orthogonal_(critic.net[0].weight)
    original = copy.deepcopy(critic)
    actor, (wrapped,) = wrap(Actor(), [critic])
    loss = with_targets(TD3Loss(actor, wrapped, bounds=(LOW, HIGH), num_qvalue_nets=3))

    layers, batch = loss.qvalue_network_params["module", "net"], make_batch()
    first, frozen = layers["0", "weight"], layers["1", "weight"]
    assert_close(first.mT @ first, torch.eye(5).expand(3, 5, 5))
    assert_close(frozen, original.net[1].weight.expand(3, 16, 16))
    predicted = loss.value_loss(batch)[1]["pred_value"]
    assert_close(predicted[:1], values([original], batch))
    assert torch.pdist(predicted).min() > 0.01


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("separate", [False, True])
def test_a_layer_shared_with_the_actor(listed, separate):
    trunk = nn.Linear(16, 16)
    actor, critics = wrap(Actor(trunk), [Critic(trunk), Critic(trunk)])
    loss = TD3Loss(
        actor, critics if listed else critics[0], bounds=(LOW, HIGH), separate_losses=separate
    )
    batch, targets = make_batch(), SoftUpdate(loss, tau=0.25)
    loss.value_loss(batch)[0].backward()
    assert (trunk.weight.grad is None) == separate
    assert len(loss.critic_parameters()) == 8 + 2 * (not separate)

    loss.zero_grad()
    loss.actor_loss(batch)[0].backward()
    fixed = copy.deepcopy(critics[0].module)
    direct = -fixed(batch["observation"], actor.module(batch["observation"])).mean()
    assert_close(trunk.weight.grad, torch.autograd.grad(direct, trunk.weight)[0])

    expected = trunk.bias.detach() + 1
    trunk.bias.data += 4
    targets.step()
    assert_close(loss.target_qvalue_network_params["1", "module", "net", "1", "bias"], expected)
    loss.load_state_dict(loss.state_dict())


def test_a_module_that_vmap_cannot_run_falls_back_with_one_warning():
    class Branching(nn.Module):
        def forward(self, hidden):
            return hidden if hidden.sum() > 0 else -hidden

    critics = [Critic(Branching()) for _ in range(3)]
    loss, batch = make_loss(critics), make_batch()
    with pytest.warns(UserWarning, match="vmap cannot run"):
        loss.value_loss(batch)
    assert_learns(loss, critics, loss.parameters(), batch)


class Counter(nn.Module):
    """Keeps its statistic by assignment, not in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, hidden):
        if self.training:
            self.calls = self.calls + 1
        return hidden


@pytest.mark.parametrize("deactivate_vmap", [False, True])
def test_statistics_move_only_in_a_networks_own_loss(deactivate_vmap):
    counters = [Counter() for _ in range(3)]
    actor, critics = Actor(counters[0]), [Critic(counter) for counter in counters[1:]]
    loss, batch = make_loss(critics, actor, deactivate_vmap=deactivate_vmap), make_batch()
    loss.value_loss(batch)
    assert [counter.calls for counter in counters] == [0, 1, 1]
    loss.actor_loss(batch)
    assert [counter.calls for counter in counters] == [1, 1, 1]

    key = "module", "net", "1", "calls"
    assert loss.target_qvalue_network_params[key].tolist() == [0, 0]
    SoftUpdate(loss).step()
    assert loss.target_qvalue_network_params[key].tolist() == [1, 1]
    assert loss.target_actor_network_params[key] == 1


def test_dropout_differs_between_critics_and_is_off_in_targets():
    critic = Critic(nn.Dropout(0.5))
    loss, batch = make_loss([critic, copy.deepcopy(critic)], policy_noise=0), make_batch()
    first, second = loss(batch), loss(batch)
    assert not torch.equal(*first["pred_value"])
    assert_close(first["target_value"], second["target_value"])


@pytest.mark.parametrize("route", ["modules", "loss"])
def test_an_optimiser_copied_with_the_loss_trains_the_copy(route):
    actor, critics = make_networks()
    loss = TD3Loss(*wrap(actor, critics), bounds=(LOW, HIGH))
    SoftUpdate(loss)  # or TorchRL warns that the targets have no updater
    owner = nn.ModuleList([actor, *critics]) if route == "modules" else loss
    pair = loss, torch.optim.SGD(owner.parameters(), lr=0.1)
    pairs, batch, before = [pair, copy.deepcopy(pair)], make_batch(), copy.deepcopy(actor)
    for one, optimiser in pairs:
        torch.manual_seed(1)
        losses = one(batch.clone())
        (losses["loss_actor"] + losses["loss_qvalue"]).backward()
        optimiser.step()
    assert not torch.equal(actor.net[0].weight, before.net[0].weight)
    assert all(map(torch.equal, *(one.parameters() for one, _ in pairs)))


@pytest.mark.parametrize("count", [2, 3])
def test_a_gradient_reaches_whichever_side_is_asked_for(count):
    critics = [Constant(1) for _ in range(count)]
    loss, batch = make_loss(critics, gamma=0), outcomes([0], [True])
    (stack,), rows = loss.critic_parameters(), [critic.value for critic in critics]
    for wanted in [stack], rows:
        found = torch.autograd.grad(loss.value_loss(batch)[0], wanted)
        assert torch.cat(found).flatten().tolist() == [2] * count
        loss.zero_grad()
        loss.value_loss(batch)[0].backward(inputs=wanted)
        assert stack.grad.flatten().tolist() == [row.grad for row in rows] == [2] * count


def test_both_sides_have_one_gradient_whatever_adds_to_it_or_clears_it():
    critics = [Constant(1), Constant(1)]
    (stack,) = make_loss(critics).critic_parameters()
    first, second = (critic.value for critic in critics)
    (3 * first).sum().backward()
    stack.sum().backward()
    assert stack.grad.flatten().tolist() == [first.grad, second.grad] == [4, 1]
    critics[0].zero_grad()
    stack.sum().backward()
    assert stack.grad.flatten().tolist() == [first.grad, second.grad] == [1, 2]
    stack.grad = None
    second.sum().backward()
    assert (stack.grad.flatten().tolist(), first.grad, second.grad) == ([0, 1], None, 1)


def test_the_list_of_critics_has_the_copies_too():
    actor, (critic,) = wrap(Actor(), [Critic()])
    loss, batch = TD3Loss(actor, critic, bounds=(LOW, HIGH), num_qvalue_nets=3), make_batch()
    assert loss.critics[0] is critic
    assert_close(values([one.module for one in loss.critics], batch), loss.q_values(batch))


def freeze_for_a_pass(loss, rows):
    rows.requires_grad_(False)
    loss.actor_loss(make_batch())
    rows.requires_grad_(True)


@pytest.mark.parametrize("after_backward", [False, True])
@pytest.mark.parametrize(
    "between",
    [freeze_for_a_pass, lambda loss, _: loss.cpu(), lambda l, _: l.load_state_dict(l.state_dict())],  # noqa: E741
)
def test_tying_again_neither_revives_a_cleared_gradient_nor_drops_one(between, after_backward):
    critics = nn.ModuleList([Constant(1), Constant(1)])
    loss = make_loss(list(critics), gamma=0)
    for _ in range(3):
        critics.zero_grad()
        if not after_backward:
            between(loss, critics)
        loss.value_loss(outcomes([0], [True]))[0].backward()
        if after_backward:
            between(loss, critics)
        assert [critic.value.grad for critic in critics] == [2, 2]


def test_new_data_of_a_stack_or_a_layer_survives_passes_moves_and_copies():
    critics = [Constant(1), Constant(1)]
    loss, batch = make_loss(critics), make_batch(1)
    nn.utils.vector_to_parameters(torch.tensor([3.0, 4]), loss.critic_parameters())
    assert loss.q_values(batch).flatten().tolist() == [3, 4]
    for number, change in enumerate([copy.deepcopy, TD3Loss.cpu]):
        critics[1].value = nn.Parameter(torch.tensor([5.0 + number]))
        assert change(loss).q_values(batch).flatten().tolist() == [3, 5 + number]


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("rule", ["frozen", "hook"])
def test_a_stack_that_is_asked_alone_follows_its_rows_rules(rule, count):
    critics = [Constant(1) for _ in range(count)]
    loss, batch, row = make_loss(critics, gamma=0), outcomes([0], [True]), critics[-1].value
    row.requires_grad_(False) if rule == "frozen" else row.register_hook(torch.neg)
    (stack,), expected = loss.critic_parameters(), [2] * (count - 1) + [-2 * (rule == "hook")]
    assert torch.autograd.grad(loss.value_loss(batch)[0], stack)[0].flatten().tolist() == expected
    loss.value_loss(batch)[0].backward()
    assert stack.grad.flatten().tolist() == expected


def test_a_discarded_loss_frees_its_critics():
    loss = make_loss([Critic(), Critic()])
    loss.value_loss(make_batch())[0].backward()
    memory = weakref.ref(loss.critic_parameters()[0].untyped_storage())
    del loss
    gc.collect()
    assert memory() is None
