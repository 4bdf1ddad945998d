"""Under PyTorch's own compiler each loss is one graph, with the eager results."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from modularl_td3 import CategoricalTD3Loss, ModernTD3Loss, TD3BCLoss, TD3Loss
from tests.objectives.parts import make_loss, same_noise, with_targets
from tests.objectives.test_sharing import build, in_sequence, inside
from tests.reference_td3 import HIGH, LOW, Actor, Critic, make_batch, wrap

pytestmark = pytest.mark.compiles


def with_a_frozen_row():
    critics = [Critic(), Critic()]
    loss = make_loss(critics)
    critics[1].net[0].requires_grad_(False)
    loss.critic_parameters()
    return loss


def with_a_hook():
    loss = make_loss([Critic(), Critic()])
    loss.after_copying = lambda one: one.critics[1].module.net[0].bias.register_hook(torch.neg)
    return loss


def normalised(**options):
    return make_loss([Critic(nn.BatchNorm1d(16)) for _ in range(2)], Actor(), **options)


LOSSES = {
    "plain": lambda: make_loss([Critic(), Critic()]),
    "copies": lambda: with_targets(
        TD3Loss(wrap(Actor(), [])[0], wrap(Actor(), [Critic()])[1][0], bounds=(LOW, HIGH))
    ),
    "batch norm": normalised,
    "joined": lambda: normalised(joined_pass=True),
    "frozen row": with_a_frozen_row,
    "hook": with_a_hook,
    "shared module": lambda: build(in_sequence, shared_learns_from="critics")[0],
    "shared layers": lambda: build(inside)[0],
    "modern": lambda: make_loss([Critic(), Critic()], kind=ModernTD3Loss),
    "cloning": lambda: make_loss([Critic(), Critic()], kind=TD3BCLoss),
    "categorical": lambda: make_loss(
        [Critic(outputs=5), Critic(outputs=5)], kind=CategoricalTD3Loss, v_min=-3, v_max=3, atoms=5
    ),
}
CASES = [("plain", "value_loss"), ("plain", "actor_loss"), *((name, "forward") for name in LOSSES)]


@pytest.mark.parametrize(("name", "method"), CASES)
def test_one_graph_gives_the_eager_losses_gradients_and_statistics(name, method):
    if name.startswith("shared") and torch.__version__ < "2.14":
        pytest.skip("PyTorch's compiler can delete a module's attribute from 2.14 on")

    def outcome(loss, compile):
        getattr(loss, "after_copying", id)(loss)
        function, results = getattr(loss, method), []
        if compile:
            function = torch.compile(function, fullgraph=True, backend=counting)
        for _ in range(2):
            result = same_noise(function, rows := batch.clone())
            losses = result[:1] if method != "forward" else result.values()
            sum(term for term in losses if term.requires_grad).backward()
            results += [result if method != "forward" else result.to_dict(), rows.to_dict()]
        weights = [*loss.parameters(), *nn.ModuleList(loss.critics).parameters()]
        return results, [weight.grad for weight in weights], loss.state_dict()

    def counting(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    loss, batch, graphs = LOSSES[name](), make_batch(), []
    assert_close(outcome(copy.deepcopy(loss), True), outcome(loss, False))
    assert len(graphs) == 1


def test_a_layer_that_is_replaced_later_is_followed():
    torch.compiler.reset()
    loss, batch = make_loss([Critic(), Critic()], policy_noise=0), make_batch()
    compiled = torch.compile(loss.value_loss, backend="aot_eager")
    compiled(batch)
    critic = loss.critics[1].module
    critic.net[2] = nn.Linear(16, 1)
    expected = critic(batch["observation"], batch["action"]).flatten()
    assert_close(compiled(batch)[1]["pred_value"][1], expected)
