"""`TD3Loss(compile=True)` in a loop that calls `backward` and its own optimisers."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from modularl_td3 import InputError, SoftUpdate, TD3Learner, TD3Loss
from tests.learners.test_td3 import CLOSE, update_alike
from tests.objectives.parts import Constant, make_loss, outcomes, same_noise
from tests.reference_td3 import Critic, ReferenceTD3, make_batch, make_networks

pytestmark = pytest.mark.filterwarnings("error:.*eagerly")


@pytest.mark.compiles
@pytest.mark.parametrize("route", ["modules", "loss"])
def test_ten_updates_match_the_reference(route, traces):
    actor, critics = make_networks()
    reference = ReferenceTD3(actor, critics, tau=0.1, lr=1e-2)
    loss = make_loss(critics, actor, compile=True)
    weights = (
        nn.ModuleList(critics).parameters() if route == "modules" else loss.critic_parameters()
    )
    adams = [torch.optim.Adam(part, lr=1e-2) for part in (weights, actor.parameters())]
    targets = SoftUpdate(loss, tau=0.1)
    for update in range(1, 11):
        batch = make_batch()
        same_noise(reference.update, batch)
        due = [loss.value_loss, loss.actor_loss] if update % 2 == 0 else [loss.value_loss]
        for adam, method in zip(adams, due, strict=False):
            adam.zero_grad()
            method(batch)[0].backward()
            adam.step()
        if update % 2 == 0:
            targets.step()
    reference.assert_matches(loss, atol=1e-5, rtol=1e-4)
    assert traces == ["value loss", "actor loss"]


def test_a_whole_call_gives_the_eager_results_and_separate_gradients(no_compiler):
    actor, critics = make_networks()
    results, batch = [], make_batch()
    for compile in False, True:
        own = copy.deepcopy((critics, actor))
        loss, rows = make_loss(*own, compile=compile), batch.clone()
        own[1].net[0].bias.register_hook(lambda gradient: 3 * gradient)
        own[0][1].net[0].bias.register_hook(lambda gradient: 5 * gradient)
        losses = same_noise(loss, rows)
        (2 * losses["loss_actor"]).backward()
        assert all(weight.grad is None for weight in loss.critic_parameters())
        losses["loss_qvalue"].backward()
        weights = [*loss.parameters(), *nn.ModuleList(own[0]).parameters()]
        results.append((losses.to_dict(), rows.to_dict(), [weight.grad for weight in weights]))
    assert_close(*results)


def test_two_batches_may_wait_for_one_backward_and_none_is_prepared_without_gradients(no_compiler):
    critic = Constant(0)
    loss = make_loss([critic], compile=True)
    first, second = (loss.value_loss(outcomes([reward], [True]))[0] for reward in (1, 10))
    (first + second).backward()
    assert critic.value.grad == -22
    with torch.no_grad():
        assert not loss.value_loss(outcomes([1], [True]))[0].requires_grad


def test_a_batch_that_needs_a_gradient_gets_it_eagerly():
    loss, batch = make_loss([Critic(), Critic()], compile=True), make_batch()
    batch["observation"].requires_grad_()
    with pytest.warns(UserWarning, match="value loss runs eagerly.*require a gradient"):
        loss.value_loss(batch)[0].backward()
    assert batch["observation"].grad.any()


def test_a_loss_for_each_row_is_refused():
    with pytest.raises(InputError, match="compile=True needs a scalar"):
        make_loss([Critic()], compile=True, reduction="none").actor_loss(make_batch())


def test_a_copy_and_a_learner_can_use_such_a_loss(no_compiler):
    loss = make_loss([Critic(), Critic()], compile=True)
    loss.value_loss(make_batch())
    eager, compiled = TD3Learner(copy.deepcopy(loss), compile=False), TD3Learner(loss)
    update_alike(eager, compiled, times=4)
    assert_close(compiled.state_dict(), eager.state_dict(), **CLOSE)


def test_pytorchs_own_compiler_still_takes_the_loss():
    loss, batch = make_loss([Critic(), Critic()], policy_noise=0), make_batch()
    found = torch.compile(loss, backend="eager")(batch.clone())
    assert_close(found.to_dict(), loss(batch).to_dict())


class WithExtras(TD3Loss):
    def forward(self, batch):
        losses = super().forward(batch)
        losses["loss_alpha"] = (self.log_alpha * self.scaled).sum() + self.elsewhere().sum()
        return losses.set("extra", self.q_values(batch).mean(self.over))


@pytest.mark.parametrize("over", [(0, 1), 0], ids=["scalar", "vector"])
def test_every_tensor_gets_its_gradient_from_every_output(over, no_compiler):
    def gradients(compile):
        torch.manual_seed(0)
        loss, batch = (
            make_loss([Critic(), Critic()], kind=WithExtras, compile=compile),
            make_batch(),
        )
        loss.log_alpha, outer, inner = (torch.ones(1, requires_grad=True) for _ in range(3))
        loss.over, loss.elsewhere, loss.scaled = over, lambda: 5 * outer, 3 * inner
        for _ in range(3):
            losses = loss(batch)
            (losses["loss_alpha"] + losses["extra"].sum()).backward(retain_graph=True)
        return [w.grad for w in (loss.log_alpha, outer, inner, *loss.critic_parameters())]

    with nullcontext() if over else pytest.warns(UserWarning, match=r"extra has shape \[12\]"):
        found = gradients(True)
    assert found[:3] == [9, 15, 9]
    assert_close(found, gradients(False))


def test_the_critics_own_weights_can_be_asked_for_their_gradient(no_compiler):
    critic = Constant(0)
    value, _ = make_loss([critic], compile=True).value_loss(outcomes([1], [True]))
    assert torch.autograd.grad(value, critic.value) == (-2,)
