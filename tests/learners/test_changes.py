"""What a user changes, in a subclass or between two updates, counts in the compiled update."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from modularl_td3 import InputError, Learner, Phase, TD3Learner, TD3Loss
from modularl_td3.capture import captured
from tests.learners.test_td3 import CLOSE, is_compiled, make_learner, update_alike
from tests.objectives.parts import Constant, make_loss, outcomes
from tests.reference_td3 import Actor, Critic, ReferenceTD3, make_batch, make_networks

pytestmark = [
    pytest.mark.filterwarnings("error:.*(eagerly|No phase)"),
    pytest.mark.usefixtures("no_compiler"),
]
both_modes = pytest.mark.parametrize("compile", [False, True])


class DirectTerm(TD3Loss):
    def value_loss(self, batch):
        loss, about = super().value_loss(batch)
        value = self.qvalue_network(batch.copy())["state_action_value"]
        return loss + 100 * value.mean(), about


class WeightPenalty(TD3Loss):
    def value_loss(self, batch):
        loss, about = super().value_loss(batch)
        return loss + 100 * sum(self.qvalue_network.parameters()).sum(), about


class TermInForward(TD3Loss):
    def forward(self, batch):
        losses = super().forward(batch)
        return losses.set("loss_extra", 100 * self.q_values(batch)[0].mean())


@both_modes
@pytest.mark.parametrize("kind", [DirectTerm, WeightPenalty, TermInForward])
def test_a_term_trains_the_critic_by_whichever_route(kind, compile):
    critics = [Constant(0), Constant(0)]
    learner = TD3Learner(make_loss(critics, kind=kind), lr=0.1, compile=compile)
    learner.update(outcomes([1], [True]))  # the reward pulls both up, and the term the first down
    assert [critic.value.item() for critic in critics] == pytest.approx([-0.1, 0.1])


@both_modes
@pytest.mark.parametrize("kind", [DirectTerm, WeightPenalty])
def test_such_a_term_reaches_any_optimiser_of_the_users(kind, compile):
    critics = [Constant(0), Constant(0)]
    loss = make_loss(critics, kind=kind, compile=compile)
    loss.value_loss(outcomes([1], [True]))[0].backward()
    assert loss.critic_parameters()[0].grad.flatten().tolist() == [98, -2]
    assert [critic.value.grad.item() for critic in critics] == [98, -2]


class WithHead(TD3Loss):
    def __init__(self, *networks, **options):
        super().__init__(*networks, **options)
        self.head = nn.Linear(3, 3)

    def value_loss(self, batch):
        loss, about = super().value_loss(batch)
        error = (self.head(batch["observation"]) - batch["next", "observation"]).square().mean()
        return loss + error, about | {"loss_head": error}


@both_modes
def test_a_module_that_a_subclass_adds_learns_as_it_would_alone(compile):
    learner = TD3Learner(make_loss([Critic(), Critic()], kind=WithHead), lr=0.1, compile=compile)
    head, batch = copy.deepcopy(learner.loss.head), make_batch()
    adam = torch.optim.Adam(head.parameters(), lr=0.1)
    for _ in range(3):
        metrics = learner.update(batch)
        adam.zero_grad()
        error = (head(batch["observation"]) - batch["next", "observation"]).square().mean()
        error.backward()
        adam.step()
    assert_close(learner.loss.head.state_dict(), head.state_dict())
    assert_close(metrics["loss_head"], error.detach())


def test_a_module_that_no_loss_uses_is_warned_of():
    loss = make_loss([Critic(), Critic()])
    loss.spare = nn.Linear(1, 1)
    with pytest.warns(UserWarning, match="No phase trains the weight spare.weight or 1 more"):
        update_alike(TD3Learner(loss, compile=False), times=2)


PLACES = {
    "actor": lambda actor, critics: [actor.net[0]],
    "both critics": lambda actor, critics: [critic.net[0] for critic in critics],
    "second critic": lambda actor, critics: [critics[1].net[0]],
    "all of the actor": lambda actor, critics: [actor],
}


@both_modes
@pytest.mark.parametrize("place", PLACES)
def test_freezing_counts_from_the_next_update(place, compile):
    networks = make_networks()
    reference = ReferenceTD3(*networks, lr=1e-2)
    learner = make_learner(*networks, lr=1e-2, compile=compile)
    update_alike(learner, reference, times=2)
    frozen = nn.ModuleList(PLACES[place](*networks)).requires_grad_(False)
    before = copy.deepcopy(frozen.state_dict())
    nn.ModuleList(PLACES[place](reference.actor, reference.critics)).requires_grad_(False)
    reference.actor_loss = lambda batch: ReferenceTD3.actor_loss(reference, batch).requires_grad_()
    update_alike(learner, reference, times=2)
    assert_close(frozen.state_dict(), before, atol=0, rtol=0)
    reference.assert_matches(learner.loss, **CLOSE)


@both_modes
@pytest.mark.parametrize("place", ["actor", "both critics"])
def test_a_layer_that_thaws_starts_as_with_pytorchs_adam(place, compile):
    networks = make_networks()
    nn.ModuleList(PLACES[place](*networks)).requires_grad_(False)
    reference = ReferenceTD3(*networks, lr=1e-2)
    learner = make_learner(*networks, lr=1e-2, compile=compile)
    update_alike(learner, reference, times=4)
    for network in networks[0], *networks[1], reference.actor, reference.critics:
        network.requires_grad_(True)
    update_alike(learner, reference, times=4)
    reference.assert_matches(learner.loss, **CLOSE)
    make_learner().load_state_dict(learner.state_dict())


def test_freezing_the_losss_own_parameters_or_a_copied_critic_freezes_every_critic():
    listed = make_loss([Critic(), Critic()])
    listed.qvalue_network_params.requires_grad_(False)
    copied = TD3Loss(listed.actor_network, copy.deepcopy(listed.qvalue_network), bounds=(0, 1))
    copied.qvalue_network.requires_grad_(False)
    assert listed.critic_parameters() == copied.critic_parameters() == []
    assert not any(weight.requires_grad for weight in listed.qvalue_network.parameters())


def new_layer(network):
    network.net[2] = nn.Linear(16, network.net[2].out_features)


def assign_state(network):
    network.load_state_dict({k: v + 0.5 for k, v in network.state_dict().items()}, assign=True)


@both_modes
@pytest.mark.parametrize("change", [new_layer, assign_state])
@pytest.mark.parametrize("which", [0, 2], ids=["actor", "second critic"])
def test_a_new_layer_is_the_one_that_trains(which, change, compile):
    actor, critics = make_networks()
    learner = make_learner(actor, critics, lr=1e-3, compile=compile)
    network = [actor, *critics][which]
    update_alike(learner, times=2)
    change(network)
    new = network.net[2].bias.detach().clone()
    update_alike(learner, times=2)
    assert 1e-5 < (network.net[2].bias - new).abs().max() < 1e-2
    held = learner.loss.qvalue_network_params[1] if which else learner.loss.actor_network_params
    assert torch.equal(held["module", "net", "2", "bias"], network.net[2].bias)


@pytest.mark.parametrize("layer", [nn.Linear(16, 3), nn.Sequential(nn.Linear(16, 2))])
def test_a_layer_of_another_form_is_named(layer):
    actor, critics = make_networks()
    learner = make_learner(actor, critics)
    actor.net[2] = layer
    with pytest.raises(InputError, match=r"weight module\.net\.2\..* of the actor.*new loss"):
        learner.update(make_batch())


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.range, self.table = np.float32(1), (-9.0, 9.0), {"shift": 0.0}
        self.act, self.dropout = torch.sin, nn.Dropout(0)

    def forward(self, hidden):
        return self.dropout(self.act(hidden * self.gain + self.table["shift"]).clamp(*self.range))


CHANGES = {
    "NumPy scalar": lambda odd, _: setattr(odd, "gain", np.float32(3)),
    "tuple": lambda odd, _: setattr(odd, "range", (0.0, 0.1)),
    "dict": lambda odd, _: odd.table.update(shift=1.0),
    "function": lambda odd, _: setattr(odd, "act", torch.tanh),
    "dropout": lambda odd, _: setattr(odd.dropout, "p", 0.5),
    "hook": lambda _, layer: layer.weight.register_hook(torch.neg),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("which", [0, 2], ids=["actor", "second critic"])
def test_no_graph_goes_stale(which, change):
    def weights(change, compile):
        torch.manual_seed(0)
        networks = Actor(Odd()), Critic(Odd()), Critic(Odd())
        learner = make_learner(networks[0], list(networks[1:]), lr=1e-2, compile=compile)
        update_alike(learner, times=2)
        change(networks[which].net[1], networks[which].net[0])
        update_alike(learner, times=2)
        return torch.cat([weight.flatten() for weight in networks[which].parameters()])

    eager = weights(CHANGES[change], False)
    assert_close(weights(CHANGES[change], True), eager, **CLOSE)
    assert (weights(lambda *_: None, False) - eager).abs().max() > 1e-3


@both_modes
def test_assignments_count_from_the_next_update_without_a_new_capture(compile, traces):
    networks = make_networks()
    reference = ReferenceTD3(*networks, lr=1e-2)
    learner = make_learner(*networks, lr=1e-2, critic_max_grad_norm=1e3, compile=compile)
    update_alike(learner, reference, times=2)
    learner.tau = reference.tau = 0.3
    learner.lr, learner.actor_lr, learner.critic_max_grad_norm = 0.02, 0.03, 1e4
    reference.critic_optimizer.param_groups[0]["lr"] = 0.02
    reference.actor_optimizer.param_groups[0]["lr"] = 0.03
    learner.policy_delay = reference.policy_delay = 1
    update_alike(learner, reference, times=3)
    reference.assert_matches(learner.loss, **CLOSE)
    assert traces == ["critic update", "actor update"] * compile
    with pytest.raises(InputError, match="betas cannot be changed"):
        learner.betas = (0, 0)


def test_no_number_is_baked_into_a_graph(monkeypatch):
    graphs, build = [], captured.build_program
    monkeypatch.setattr(
        captured, "build_program", lambda t, *a: graphs.append(t.graph.code) or build(t, *a)
    )
    names = "lr", "eps", "tau", "actor_max_grad_norm", "critic_max_grad_norm"
    for number in 0.1, 0.2:
        numbers = dict.fromkeys([*names, "actor_weight_decay", "critic_weight_decay"], number)
        update_alike(make_learner(**numbers, betas=(number, number), compile=True), times=2)
    assert len(graphs) == 4
    assert graphs[:2] == graphs[2:]


@both_modes
def test_eval_mode_reaches_the_networks(compile):
    actor, critics = Actor(nn.BatchNorm1d(16)), [Critic(nn.BatchNorm1d(16)) for _ in range(2)]
    learner = make_learner(actor, critics, compile=compile)
    for mode in True, False:
        learner.loss.train(mode)
        update_alike(learner, times=2)
    assert [one.net[1].num_batches_tracked for one in (actor, *critics)] == [1, 2, 2]


def test_two_learners_in_two_threads_do_as_one_after_the_other():
    def quiet_learners():
        torch.manual_seed(0)
        learners = [make_learner(compile=True, lr=1e-2) for _ in range(2)]
        for learner in learners:
            learner.loss.policy_noise = 0  # the threads would draw it in any order
        return learners

    def train(learner):
        for _ in range(4):
            learner.update(batch.clone())
        assert is_compiled(learner)
        return learner.state_dict()

    batch, call = make_batch(), nn.Module.__call__
    expected = list(map(train, quiet_learners()))
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(train, quiet_learners())), expected, atol=0, rtol=0)
    assert nn.Module.__call__ is call


class WithTotal(TD3Loss):
    def value_loss(self, batch):
        loss, about = super().value_loss(batch)
        return loss, about | {"td_error": torch.full((1,), 49.0), "bc": torch.tensor(3.0)}

    def forward(self, batch):
        losses = super().forward(batch)
        return losses.set("loss", losses["loss_actor"] + losses["loss_qvalue"])


def test_a_total_is_not_counted_twice_and_a_subclass_keeps_its_metrics_and_priorities():
    critic, batch = Constant(0), outcomes([1], [True])
    sgd = torch.optim.SGD(critic.parameters(), lr=0.1)
    learner = TD3Learner(make_loss([critic], kind=WithTotal), optimizers=(None, sgd), compile=False)
    assert learner.update(batch)["bc"] == 3
    assert (critic.value.item(), batch["td_error"].item()) == pytest.approx((0.2, 49))


class Declaring(WithHead):
    def phases(self):
        critic, actor = super().phases()
        head = Phase("head", lambda _: self.head.bias.sum(), [self.head.bias])
        return [
            replace(critic, lr=0.25, weights=self.critic_parameters),
            replace(actor, every=3),
            head,
        ]


def test_what_a_loss_declares_holds_and_the_learners_arguments_fill_in_the_rest():
    loss = make_loss([critic := Constant(0)], kind=Declaring)
    loss.head.weight.requires_grad_(False)
    learner, bias = TD3Learner(loss, lr=0.5, eps=1, compile=False), loss.head.bias.clone()
    learner.update(outcomes([1], [True]))
    assert critic.value.item() == pytest.approx(0.25 * 2 / (2 + 1))
    assert_close(loss.head.bias, bias - 0.5 / (1 + 1))
    assert learner.policy_delay == 3
    with pytest.raises(InputError, match=r"declares lr=0\.25 for its critic phase"):
        TD3Learner(loss, critic_lr=0.1)
    with pytest.raises(InputError, match=r"declares every=3 for its actor phase"):
        TD3Learner(loss, policy_delay=2)


@both_modes
@pytest.mark.filterwarnings("error::UserWarning", "ignore:.*compiler")
def test_a_phase_may_list_only_the_weights_that_are_not_frozen(compile):
    actor, critics = make_networks()
    reference, loss = ReferenceTD3(actor, critics, lr=1e-2), make_loss(critics, actor)
    phases = [
        Phase("critic", loss.value_loss, loss.critic_parameters),
        Phase("actor", loss.actor_loss, loss.actor_parameters, every=2, moves_targets=True),
    ]
    learner = Learner(loss, phases=phases, lr=1e-2, compile=compile)
    for learns in True, False, True:
        for network in actor, *critics, reference.actor, *reference.critics:
            network.net[0].requires_grad_(learns)
        update_alike(learner, reference, times=2)
    reference.assert_matches(loss, **CLOSE)


def test_a_critic_or_a_thawed_layer_that_the_optimiser_lacks_is_warned_of():
    actor, critics = make_networks()
    actor.net[0].requires_grad_(False)
    weights = actor.net[2].parameters(), critics[0].parameters()
    learner = make_learner(actor, critics, optimizers=[torch.optim.Adam(own) for own in weights])
    with pytest.warns(UserWarning, match="No phase trains the weight qvalue_network_params"):
        update_alike(learner, times=2)
    actor.requires_grad_(True)
    with pytest.warns(UserWarning, match="No phase trains the weight actor_network_params"):
        update_alike(learner, times=2)


class Scaled(Constant):
    def __init__(self):
        super().__init__(1)
        self.factors, self.options = [1], SimpleNamespace(factor=1)

    def forward(self, *inputs):
        return super().forward(*inputs) * self.factors[0] * self.options.factor


def test_a_list_or_an_object_of_one_critic_counts_and_a_copied_critic_speaks_for_all():
    def values(loss):
        return loss.q_values(make_batch(1)).flatten().tolist()

    critic = Scaled()
    loss = make_loss([Scaled(), critic, Scaled()])
    critic.factors[0] = 2
    assert values(loss) == [1, 2, 1]
    critic.factors[0], critic.options.factor = 1, 3
    assert values(loss) == [1, 3, 1]
    copied = TD3Loss(loss.actor_network, copy.deepcopy(loss.qvalue_network), bounds=(0, 1))
    copied.qvalue_network.module.factors[0] = 5
    assert values(copied) == [5, 5]


class Embedded(Critic):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 3, max_norm=1)

    def forward(self, observation, action):
        return super().forward(observation + self.table((observation[..., 0] > 0).long()), action)


@pytest.mark.parametrize("count", [2, 3])
@both_modes
def test_a_layer_that_writes_its_weight_trains(count, compile):
    actor, critics = Actor(), [Embedded() for _ in range(count)]
    reference = ReferenceTD3(actor, critics, lr=1e-2)
    learner = TD3Learner(make_loss(critics, actor), lr=1e-2, compile=compile)
    update_alike(learner, reference, times=4)
    reference.assert_matches(learner.loss, **CLOSE)
