import copy
from functools import partial

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler
from torch.testing import assert_close

from modularl_td3 import InputError, TD3Learner, TD3Loss
from modularl_td3.learners.learner import Learner
from modularl_td3.objectives.phase import Phase
from tests.learners.test_td3 import CLOSE, is_compiled, make_buffer, update_alike
from tests.reference_td3 import HIGH, LOW, ReferenceTD3, make_batch, make_networks, mlp, wrap

pytestmark = pytest.mark.filterwarnings("error:.*(eagerly|No phase)")

TRACEABLE = {
    **{name: getattr(optim, name) for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW")},
    **{
        name: getattr(optim, name) for name in ("ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
    },
    "fused Adam": partial(optim.Adam, fused=True, amsgrad=True, weight_decay=0.1),
    "Nesterov": partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1, foreach=True),
    "centred RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True),
}


def error(network, batch):
    return (network(batch["observation"]) - batch["action"]).square().mean()


class PlainLoop:
    def __init__(self, network, kind, schedule=None):
        self.network, self.optimizer = network, kind(network.parameters(), lr=1e-2)
        self.scheduler = schedule and schedule(self.optimizer)

    def update(self, batch):
        self.optimizer.zero_grad()
        error(self.network, batch).backward()
        self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()


def learner_and_loop(kind, schedule=None):
    network = mlp(3, 2)
    parts, plain = (PlainLoop(one, kind, schedule) for one in (network, copy.deepcopy(network)))
    objective = partial(error, network)
    phase = Phase("fit", objective, optimizer=parts.optimizer, scheduler=parts.scheduler)
    return Learner(network, phases=[phase], batch_size=12), plain


@pytest.mark.compiles
@pytest.mark.parametrize("name", TRACEABLE)
def test_pytorchs_optimisers_compile_once_under_a_falling_rate(name, traces):
    learner, plain = learner_and_loop(
        TRACEABLE[name], partial(lr_scheduler.ExponentialLR, gamma=0.8)
    )
    update_alike(learner, plain, times=8)
    assert is_compiled(learner)
    assert len(traces) <= 2  # the step that makes the state, and the next
    assert_close(learner.loss.state_dict(), plain.network.state_dict(), **CLOSE)


@pytest.mark.parametrize("kind", [optim.Adam, partial(optim.SGD, momentum=0.9)])
def test_a_scheduler_may_cycle_the_momentum_and_is_saved(kind, no_compiler, traces):
    schedule = partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=30)
    (first, plain), (second, _) = learner_and_loop(kind, schedule), learner_and_loop(kind, schedule)
    update_alike(first, plain, times=20)
    assert len(traces) <= 2
    second.update(make_batch())
    second.load_state_dict(first.state_dict())
    update_alike(second, plain, times=5)
    assert_close(second.loss.state_dict(), plain.network.state_dict(), **CLOSE)


def test_a_change_to_a_group_between_updates_counts(no_compiler):
    learner, plain = learner_and_loop(optim.AdamW)
    for change in {}, {"lr": 0.1}, {"weight_decay": 0.5}, {"maximize": True}:
        for optimizer in learner._runners["fit"].phase.optimizer, plain.optimizer:
            optimizer.param_groups[0].update(change)
        update_alike(learner, plain, times=3)
    assert_close(learner.loss.state_dict(), plain.network.state_dict(), **CLOSE)


def test_an_optimiser_that_cannot_be_traced_is_named_and_runs_eagerly():
    learner, plain = learner_and_loop(optim.Adafactor)
    with pytest.warns(UserWarning, match="fit update with Adafactor runs eagerly"):
        update_alike(learner, plain, times=3)
    assert_close(learner.loss.state_dict(), plain.network.state_dict(), **CLOSE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((optim.LBFGS,), "LBFGS needs a 'closure'"),
        ((optim.SGD, lr_scheduler.ReduceLROnPlateau), "step it between updates"),
    ],
)
def test_what_needs_more_than_a_gradient_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        learner_and_loop(*arguments)


@pytest.mark.compiles
@pytest.mark.parametrize("route", ["modules", "loss"])
def test_td3_with_other_optimisers_matches_the_reference(route):
    actor, critics = make_networks()
    reference = ReferenceTD3(actor, critics)
    reference.actor_optimizer = optim.RMSprop(reference.actor.parameters(), lr=1e-3)
    reference.critic_optimizer = optim.NAdam(reference.critics.parameters(), lr=1e-2)
    loss = TD3Loss(*wrap(actor, critics), bounds=(LOW, HIGH))
    weights = torch.nn.ModuleList(critics).parameters()
    optimizers = (
        optim.RMSprop(loss.actor_parameters(), lr=1e-3),
        optim.NAdam(weights if route == "modules" else loss.critic_parameters(), lr=1e-2),
    )
    learner = TD3Learner(loss, optimizers=optimizers)
    update_alike(learner, reference, times=8)
    assert is_compiled(learner)
    reference.assert_matches(loss, **CLOSE)


def test_schedulers_step_with_their_own_optimisers():
    loss = TD3Loss(*wrap(*make_networks()), bounds=(LOW, HIGH))
    optimizers = [
        optim.SGD(w, lr=0.01) for w in (loss.actor_parameters(), loss.critic_parameters())
    ]
    schedulers = [lr_scheduler.ExponentialLR(one, 0.5) for one in optimizers]
    learner = TD3Learner(loss, optimizers=optimizers, schedulers=schedulers, compile=False)
    learner.learn(make_buffer(), 4)
    assert [one.param_groups[0]["lr"] for one in optimizers] == [0.01 / 4, 0.01 / 16]
    for option in {"lr": 0.1}, {"critic_weight_decay": 0.1}, {"betas": (0, 0)}, {"actor_lr": 0}:
        with pytest.raises(InputError, match=r"leave \w+ out"):
            TD3Learner(loss, optimizers=optimizers, **option)
