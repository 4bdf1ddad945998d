"""Whatever Python state a learner has, it does what the eager one does, or says that it cannot."""

import itertools
import random
import warnings
from argparse import Namespace
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from modularl_td3 import Learner, Phase, TD3Learner, TD3Loss
from tests.learners.test_td3 import is_compiled, make_buffer, make_learner
from tests.objectives.parts import make_loss
from tests.reference_td3 import Actor, Critic, make_batch, make_networks

pytestmark = pytest.mark.usefixtures("no_compiler")
GAIN = 1.0


@dataclass
class Options:
    gain: float = 1.0


# Each kind gives a number that the critics' loss reads, and a change that comes from outside.
def numpy_generator(loss):
    loss.rng = np.random.default_rng(0)
    return lambda: 1 + loss.rng.random(), None


def python_generator(loss):
    rng = random.Random(0)
    return lambda: 1 + abs(rng.gauss(0, 1)), None


def iterator(loss):
    loss.count = itertools.count(1)
    return lambda: next(loss.count), None


def generator_function(loss):
    numbers = (1 + step // 5 for step in itertools.count())
    return lambda: next(numbers), None


def moving_average(loss):
    loss.recent = deque([1.0], maxlen=3)
    return lambda: loss.recent.append(1 + sum(loss.recent) / 3) or loss.recent[-1], None


def log(loss):
    return lambda: loss.log.append(len(loss.log)) or 1.0, None


def rare_counter(loss):
    calls = [0]

    def read():
        calls[0] += 1
        return 1 + calls[0] // 7

    return read, None


def counter_that_starts_late(loss):
    loss.counts, loss.calls = False, 1

    def read():
        loss.calls += loss.counts
        return loss.calls

    return read, lambda: setattr(loss, "counts", True)


def namespace(loss):
    arguments = Namespace(gain=1.0)
    return lambda: arguments.gain, lambda: setattr(arguments, "gain", 3.0)


def data_class(loss):
    options = Options()
    return lambda: options.gain, lambda: setattr(options, "gain", 3.0)


def class_attribute(loss):
    kind = type("Settings", (), {"gain": 1.0})
    return lambda: kind.gain, lambda: setattr(kind, "gain", 3.0)


def module_global(loss):
    globals()["GAIN"] = 1.0
    return lambda: GAIN, lambda: globals().update(GAIN=3.0)


def array(loss):
    table = np.ones(3)
    return lambda: float(table[1]), lambda: table.fill(3)


def count_of_updates(loss):
    return lambda: 1 + (loss.learners[0].critic_updates > 6), None


def growing_buffer(loss):
    demos = make_buffer(8)
    demos.empty()
    demos.extend(make_batch(2))
    rows = make_batch(6).set("action", torch.full((6, 2), 9.0))
    return lambda: demos.sample(16)["action"].abs().mean(), lambda: demos.extend(rows)


def across_phases(loss):
    loss.counts_actor_steps = True
    return lambda: 1 + loss.actor_steps, None


def lazy_table(loss):
    def read():
        if not hasattr(loss, "table"):
            loss.table = torch.linspace(0.1, 0.9, 7).exp()
        return loss.table.mean()

    return read, None


def growing_table(loss):
    loss.size = 0

    def read():
        if loss.size < 7:
            loss.size, loss.table = 7, torch.linspace(0.1, 0.9, 7).exp()
        return loss.table.mean()

    return read, None


COMPILING = [
    growing_table,
    namespace,
    data_class,
    class_attribute,
    module_global,
    array,
    lazy_table,
]
KINDS = [
    *(numpy_generator, python_generator, iterator, generator_function, moving_average, log),
    *(rare_counter, counter_that_starts_late, count_of_updates, growing_buffer, across_phases),
    *COMPILING,
]


class Stateful(TD3Loss):
    def __init__(self, *networks, kinds, **options):
        super().__init__(*networks, **options)
        self.log, self.learners, self.actor_steps, self.counts_actor_steps = [], [], 0, False
        self.reads, self.changes = zip(*(kind(self) for kind in kinds), strict=True)

    def critic_distance(self, q, target):
        for read in self.reads:
            target = target + read()
        return super().critic_distance(q, target)

    def actor_objective(self, q, pair, batch):
        self.actor_steps += self.counts_actor_steps
        return -q[0]


def stateful_learner(kinds, compile):
    torch.manual_seed(0)
    actor, critics = make_networks()
    loss = make_loss(critics, actor, Stateful, kinds=kinds)
    loss.learners.append(TD3Learner(loss, lr=1e-2, eps=1e-3, batch_size=8, compile=compile))
    return loss.learners[0]


def train(kinds, *, compile, rounds=(4, 4, 4), change_before=2, by_update=False):
    learner, buffer, metrics = stateful_learner(kinds, compile), make_buffer(), []
    for number, updates in enumerate(rounds):
        for change in filter(None, learner.loss.changes) if number == change_before else ():
            change()
        if by_update:
            metrics += [learner.update(buffer.sample(8)).to_dict() for _ in range(updates)]
        else:
            metrics.append(learner.learn(buffer, updates).to_dict())
    return learner, (learner.state_dict(), metrics, learner.loss.log, torch.rand(1))


def assert_as_eager(kinds, **plan):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        learner, found = train(kinds, compile=True, **plan)
    assert_close(found, train(kinds, compile=False, **plan)[1], atol=1e-4, rtol=1e-4)
    return learner, any("runs eagerly" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_state_gives_the_eager_results(kind):
    rounds = (8, 8, 8) if kind in (count_of_updates, across_phases) else (4, 4, 4)
    learner, noticed = assert_as_eager([kind], rounds=rounds)
    assert noticed == (kind not in COMPILING) or kind in (growing_buffer, across_phases)
    assert noticed != is_compiled(learner)


@settings(max_examples=15)
@given(
    kinds=st.lists(st.sampled_from(KINDS), min_size=1, max_size=3, unique=True),
    rounds=st.lists(st.integers(1, 5), min_size=2, max_size=3),
    change_before=st.integers(0, 2),
    by_update=st.booleans(),
)
def test_any_mixture_gives_the_eager_results(kinds, rounds, change_before, by_update):
    assert_as_eager(kinds, rounds=rounds, change_before=change_before, by_update=by_update)


def test_a_rate_that_changes_the_loss_within_one_call_of_learn_is_followed():
    def outcome(compile):
        loss = stateful_learner([namespace], compile=False).loss

        def rate(updates):
            if updates == 10:
                loss.changes[0]()
            return 1e-3

        return TD3Learner(loss, lr=rate, batch_size=8, compile=compile).learn(make_buffer(), 14)

    assert_close(outcome(True).to_dict(), outcome(False).to_dict())


class Lookahead(torch.optim.SGD):
    def step(self):
        super().step()
        self.t = getattr(self, "t", 0) + 1
        for group in self.param_groups:
            group["k"] = group.get("k", 0) + 1
            for weight in group["params"] if group["k"] % 5 == 0 else ():
                weight.data.mul_(0.5)


class Decaying(torch.optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["lr"] *= 0.9


class Halving(torch.optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["lr"] = self.param_groups[0]["lr"] / 2


@pytest.mark.parametrize("kind", [Lookahead, Decaying, Halving])
def test_an_optimisers_own_state_moves_once_for_each_update(kind):
    def outcome(compile):
        torch.manual_seed(0)
        layer = nn.Linear(3, 1)
        optimizer = kind(layer.parameters(), lr=0.1)
        phase = Phase("fit", lambda batch: layer(batch["observation"]).square().mean())
        learner = Learner(layer, phases=[phase], optimizer=optimizer, compile=compile)
        learner.learn(make_buffer(), 20)
        group = optimizer.param_groups[0]
        return layer.state_dict(), group["lr"], group.get("k", 20), getattr(optimizer, "t", 20)

    with pytest.warns(UserWarning, match="runs eagerly"):
        found = outcome(True)
    assert_close(found, outcome(False))
    assert found[2:] == (20, 20)


def test_a_cumulative_average_counts_each_batch_once():
    critics = [Critic(nn.BatchNorm1d(16, momentum=None)) for _ in range(2)]
    with pytest.warns(UserWarning, match="runs eagerly"):
        make_learner(Actor(), critics, compile=True).learn(make_buffer(), 5)
    assert [critic.net[1].num_batches_tracked for critic in critics] == [5, 5]
