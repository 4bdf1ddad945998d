import cProfile
import logging
import os
import sys
import threading
import time
import warnings
from argparse import Namespace
from collections import deque
from contextlib import nullcontext
from contextvars import ContextVar, copy_context
from dataclasses import asdict, dataclass
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, interaction_type, set_interaction_type
from torch import nn
from torchrl.modules import MLP, ValueOperator

from modularl_td3 import RunError, TD3Loss
from modularl_td3.capture import Captured, captured
from tests import reference_td3
from tests.reference_td3 import make_batch

pytestmark = pytest.mark.usefixtures("no_compiler")


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@dataclass(slots=True)
class Slotted:
    gain: float


GAIN, SETTINGS, LOCAL = 1.0, Namespace(gain=1.0), threading.local()
VARIABLE = ContextVar("gain", default=1.0)


class Config:
    gain = 1.0


@cache
def cached():
    return Plain(gain=1.0)


def by_name(holder, number):
    return getattr(holder, f"gain_{number}") * getattr(holder, "later", 1)


def scaled(x, by):
    return x * by


def closure(by):
    def change(new):
        nonlocal by
        by = new

    return (lambda x: x * by), change


class Net(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.number, self.array = np.float32(2), np.array([1.5, 2], np.float32)
        self.pair, self.gains, self.table = (1.5, (2, 3)), [1.5], {"a": {"b": 2.0}}
        self.act, self.partial = torch.sin, partial(scaled, by=2.0)
        self.closure, self.change_closure = closure(2.0)
        self.plain = Plain(members=[nn.LeakyReLU(0.5)], shift=torch.ones(2), slotted=Slotted(2.0))
        self.entries = TensorDict(shift=torch.ones(2)).lock_()
        self.history, self.parts = [], nn.ModuleList([nn.Identity()])
        self.parts[0].gain, self.extra, self.options = (
            1.0,
            Plain(gain_0=1.0, unread=np.zeros(10**6), rows=iter([])),
            {"a": Plain(gain=1.0)},
        )
        self.scales, self.fields = {"a": 2.0}, Slotted(1.0)
        self.updates, self.logger = 0, logging.getLogger("net")

    def forward(self, x):
        self.logger.debug("off, so it records nothing")
        x = x * GAIN * SETTINGS.gain * Config.gain * cached().gain * LOCAL.gain * VARIABLE.get()
        x = x * by_name(self.extra, len(x) - 1) + self.offset
        x = x * self.options.get("a").gain
        x = x * self.scales.get("a", 1) * asdict(self.fields)["gain"] * getattr(self, "gone", 1)
        for part in self.parts:
            x = x * part.gain
        y = self.layer(x.clone().requires_grad_()) * float(self.number) * torch.tensor(self.array)
        y = self.closure(self.partial(self.act(y))) * self.pair[1][0] * self.table["a"]["b"]
        for gain in self.gains:
            y = y * gain
        y = self.plain.members[0](y - 30) * self.plain.slotted.gain
        y = (y + self.plain.shift + self.entries["shift"]).square().sum()
        return torch.autograd.grad(y, self.layer.weight)[0]


def assign(path, value):
    def change(net):
        *owners, name = path.split(".")
        for owner in owners:
            net = getattr(net, owner)
        setattr(net, name, value)

    return change


MATTERS = {
    "NumPy scalar": assign("number", np.float32(3)),
    "array": assign("array", np.array([3, 4], np.float32)),
    "array in place": lambda net: net.array.fill(3),
    "tuple": assign("pair", (1.5, (4, 3))),
    "list entry": lambda net: net.gains.__setitem__(0, 3.0),
    "longer list": lambda net: net.gains.append(3.0),
    "dict's value": lambda net: net.table["a"].update(b=3.0),
    "dict's key": lambda net: net.scales.update(b=net.scales.pop("a")),
    "field that is read by asdict": assign("fields.gain", 3.0),
    "function": assign("act", torch.tanh),
    "partial": assign("partial", partial(scaled, by=3.0)),
    "partial's keyword": lambda net: net.partial.keywords.update(by=3.0),
    "closure": lambda net: net.change_closure(3.0),
    "module in an object": lambda net: setattr(net.plain.members[0], "negative_slope", 0.1),
    "tensor in an object": assign("plain.shift", torch.zeros(2)),
    "slot": assign("plain.slotted.gain", 3.0),
    "TensorDict's entry": lambda net: net.entries.unlock_().set("shift", torch.zeros(2)),
    "attribute with a computed name": assign("extra.gain_0", 3.0),
    "attribute that was missing": assign("extra.later", 3.0),
    "attribute over the class's": assign("offset", 1.0),
    "attribute of a listed layer": lambda net: setattr(net.parts[0], "gain", 3.0),
    "object in a dict": lambda net: setattr(net.options["a"], "gain", 3.0),
    "tensor hook": lambda net: net.layer.weight.register_hook(lambda grad: 2 * grad),
    "backward hook": lambda net: net.layer.register_full_backward_pre_hook(
        lambda _, grads: (2 * grads[0],)
    ),
}
HARMLESS = {
    "equal number": lambda net: setattr(net, "number", np.float32(2)),
    "equal tuple": lambda net: setattr(net, "pair", (1.5, (len("ab"), 3))),
    "attribute that is not read": lambda net: setattr(net, "updates", net.updates + 1),
    "list that is not read": lambda net: net.history.append(1),
    "TensorDict's cache": lambda net: net.entries.flatten_keys(),
}
EQUAL = {
    "array": lambda net: setattr(net, "array", net.array.copy()),
    "dict": lambda net: setattr(net, "table", {"a": {"b": float("2")}}),
    "partial": lambda net: setattr(net, "partial", partial(scaled, by=2.0)),
    "object": lambda net: setattr(net.plain, "slotted", Slotted(2.0)),
}
OUTSIDE = {
    "global": lambda patch: patch.setitem(globals(), "GAIN", 3.0),
    "namespace": lambda patch: patch.setattr(SETTINGS, "gain", 3.0),
    "class": lambda patch: patch.setattr(Config, "gain", 3.0),
    "own class": lambda patch: patch.setattr(Net, "offset", 1.0),
    "singleton": lambda patch: patch.setattr(cached(), "gain", 3.0),
    "thread's": lambda patch: patch.setattr(LOCAL, "gain", 3.0),
}
X = torch.tensor([[0.3, -0.7]])


@pytest.fixture
def net():
    LOCAL.gain = 1.0
    return Net()


@pytest.fixture
def step(net):
    step = Captured(net, name="step")
    for _ in range(3):  # past its first audit, so that only the guard can notice a change
        step(X)
    yield step
    assert step.enabled


@pytest.mark.parametrize("change", MATTERS)
def test_a_change_takes_effect(net, step, change):
    old = step(X)
    MATTERS[change](net)
    new = step(X)
    torch.testing.assert_close(new, net(X))
    assert not torch.allclose(new, old)


@pytest.mark.parametrize("change", OUTSIDE)
def test_a_change_outside_the_module_takes_effect(net, step, change, monkeypatch):
    old = step(X)
    OUTSIDE[change](monkeypatch)
    torch.testing.assert_close(step(X), net(X))
    assert not torch.allclose(net(X), old)


def local_classes():
    gain = 1.0

    class Gain:
        def __call__(self):
            return gain

    class Holder:
        value = property(lambda self: gain)

    def change():
        nonlocal gain
        gain = 3.0

    return Gain(), Holder(), change


def imported_late():
    import tests.reference_td3 as module

    return module.SCALE


def indirect_reads(patch):
    called, holder, change = local_classes()
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 3.0)
    normal = torch.distributions.Normal(torch.tensor(1.0), 1.0)
    patch.setattr(reference_td3, "SCALE", 1.0, raising=False)
    return {
        "special method": (lambda: called(), change),
        "property": (lambda: holder.value, change),
        "import": (imported_late, lambda: patch.setattr(reference_td3, "SCALE", 3.0)),
        "globals()": (lambda: globals()["GAIN"], lambda: patch.setitem(globals(), "GAIN", 3.0)),
        "scheduler": (
            lambda: scheduler.get_last_lr()[0],
            lambda: (optimizer.step(), scheduler.step()),
        ),
        "distribution": (lambda: normal.mean, lambda: setattr(normal, "loc", torch.tensor(3.0))),
    }


@pytest.mark.parametrize(
    "way", ["special method", "property", "import", "globals()", "scheduler", "distribution"]
)
def test_a_value_that_is_read_indirectly_takes_effect(way, monkeypatch):
    read, change = indirect_reads(monkeypatch)[way]
    step = Captured(lambda: torch.ones(()) * read(), name="step")
    assert [step() for _ in range(3)] == [1] * 3
    change()
    assert (step(), step.enabled) == (3, True)


def test_an_environment_variable_takes_effect(monkeypatch):
    step = Captured(lambda: torch.tensor(float(os.environ.get("GAIN", 1))), name="step")
    assert [step() for _ in range(3)] == [1] * 3
    monkeypatch.setenv("GAIN", "3")
    assert step() == 3


def test_a_context_variable_takes_effect(net, step):
    context = copy_context()
    context.run(VARIABLE.set, 3.0)
    torch.testing.assert_close(context.run(step, X), context.run(net, X))


@pytest.mark.parametrize("change", HARMLESS)
def test_a_harmless_change_costs_nothing(net, step, change, traces):
    HARMLESS[change](net)
    step(X)
    assert not traces


@pytest.mark.parametrize("change", EQUAL)
def test_an_equal_object_costs_no_compilation(net, step, change, monkeypatch):
    monkeypatch.setattr(captured, "build_program", None)
    EQUAL[change](net)
    torch.testing.assert_close(step(X), net(X))


def test_a_removed_hook_stops_acting(net, step):
    old = step(X)
    with net.layer.weight.register_hook(lambda grad: 2 * grad):
        torch.testing.assert_close(step(X), 2 * old)
    torch.testing.assert_close(step(X), old)


RECORDERS = {
    "list": lambda holder, value: holder.log.append(value),
    "full deque": lambda holder, value: holder.recent.append(object()),
    "attribute": lambda holder, value: setattr(holder, "last", value),
    "print": lambda holder, value: print("step"),
    "logger": lambda holder, value: logging.getLogger("net").error("step"),
    "clock": lambda holder, value: time.perf_counter(),
}


@pytest.mark.parametrize("name", RECORDERS)
def test_a_step_that_records_runs_once_for_each_call(name, capsys):
    holder = SimpleNamespace(log=[], recent=deque([0], maxlen=1), last=None)
    total, record = torch.zeros(()), RECORDERS[name]
    step = Captured(lambda: record(holder, total.add_(1) + 0) and None, name="step")
    with pytest.warns(UserWarning, match="runs eagerly.*it (changes|calls)"):
        for _ in range(6):
            step()
    assert total == 6
    assert holder.log == [1, 2, 3, 4, 5, 6] * (name == "list")
    assert capsys.readouterr().out == "step\n" * 6 * (name == "print")


def test_what_a_first_call_sets_up_is_not_taken_back():
    holder = SimpleNamespace(ready=False, total=torch.zeros(()))

    def count():
        if not holder.ready:
            holder.ready = bool(holder.total.fill_(10) is not None)
        return holder.total.add_(1).clone()

    step = Captured(count, name="step")
    assert [step().item() for _ in range(3)] == [11, 12, 13]


def test_an_attribute_that_keeps_changing_is_named(net, step, monkeypatch):
    monkeypatch.setattr(captured, "MOST_VARIANTS", 1)
    net.number = np.float32(5)
    with pytest.warns(UserWarning, match=r"Net\.number keep changing"):
        step(X)
    step.enabled = True


def test_an_optimiser_matters_only_to_the_step_that_uses_it(traces):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.data.zero_()
    layer.weight.grad = torch.ones(1, 1)
    layer.optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    layer.scheduler = torch.optim.lr_scheduler.StepLR(layer.optimizer, 10, gamma=0.5)
    descend = Captured(lambda: layer.optimizer.step(), name="descend")
    predict = Captured(layer, name="predict")
    for _ in range(30):
        descend()
        layer.scheduler.step()
        prediction = predict(torch.ones(1))
    assert prediction == -(10 + 5 + 2.5)
    assert (traces.count("descend"), traces.count("predict")) == (
        1 + 3,
        1,
    )  # setting up, and 3 rates


def test_global_settings_take_effect():
    layer = nn.Linear(2, 2)
    step = Captured(lambda x: layer(x) + (interaction_type() == "mode"), name="s")
    plain = step(X)
    with set_interaction_type("mode"):
        torch.testing.assert_close(step(X), plain + 1)
    with nn.modules.module.register_module_forward_hook(
        lambda module, _, y: 2 * y if module is layer else y
    ):
        torch.testing.assert_close(step(X), 2 * plain)
    for _ in range(2):
        with torch.autocast("cpu"):
            torch.testing.assert_close(step(X), layer(X))
        layer.weight.data.add_(1)

    ones = Captured(lambda: torch.ones(1), name="step")
    assert ones().dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert ones().dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_data_counts_only_if_it_is_read_and_is_named_if_too_large_to_check():
    holder = SimpleNamespace(small=[1.0], data=[1.0] * 10**6)
    small, large = (
        Captured(read, name="step")
        for read in (lambda x: x * holder.small[0], lambda x: x * holder.data[5000])
    )
    with pytest.warns(UserWarning, match=r"SimpleNamespace\.data, which is too large"):
        assert [step(X)[0, 0] for step in (small, large, small, large)] == [X[0, 0]] * 4
    assert small.enabled


def hidden_number():
    """Python cannot see into PyTorch's own settings."""
    return torch.tensor(float(torch.are_deterministic_algorithms_enabled()))


@pytest.mark.parametrize("calls_before", [1, 5])
def test_an_audit_finds_what_the_guard_cannot_see(calls_before):
    step = Captured(hidden_number, name="step")
    assert [step() for _ in range(calls_before)] == [0] * calls_before
    torch.use_deterministic_algorithms(True)
    try:
        if calls_before == 1:  # no stale call has run
            with pytest.warns(UserWarning, match="second call did other things"):
                assert step() == 1
        else:
            with pytest.raises(RunError, match="outside Python's objects changed"):
                for _ in range(2 * captured.AUDIT_GROWTH):
                    step()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("when", [5, captured.PROBATION + 9])
@pytest.mark.parametrize("key", ["gain", "unread"])
def test_a_change_between_disturbed_calls_is_followed_or_named(key, when):
    values, found = {"gain": 1.0, "unread": 1.0}, []
    step = Captured(lambda: torch.tensor(values["gain"]), name="step")
    is_missed = key == "gain" and when > captured.PROBATION
    error = pytest.raises(RunError, match="values changed while the compiled step")
    with error if is_missed else nullcontext(), step.repeating(undisturbed=False):
        for call in range(when + 5):
            values[key] = 1.0 + (call >= when)
            found.append(step())
    assert is_missed or found == [1] * when + [1 + (key == "gain")] * 5


def test_a_value_that_changes_back_between_disturbed_calls_is_followed():
    holder, found = SimpleNamespace(gain=1.0), []
    step = Captured(lambda: torch.tensor(holder.gain), name="step")
    gains = ([1.0] * 30 + [2.0] * 3) * 12
    with step.repeating(undisturbed=False):
        for holder.gain in gains:
            found.append(step())
    assert found == gains


def new_global():
    global COUNT
    COUNT = globals().get("COUNT", 0) + 1


@pytest.mark.parametrize("holder", [nn.Parameter(X), type("Kind", (), {}), lambda: None, None])
def test_a_counter_that_the_first_call_creates_counts_every_call(holder):
    def count():
        holder.count = getattr(holder, "count", 0) + 1

    step = Captured(count if holder is not None else new_global, name="step")
    with pytest.warns(UserWarning, match="runs eagerly"):
        for _ in range(6):
            step()
    assert (globals().pop("COUNT") if holder is None else holder.count) == 6


def test_a_step_that_fails_when_traced_after_it_has_counted_stops():
    holder = SimpleNamespace(count=0)

    def step():
        holder.count += 1
        assert not torch.compiler.is_compiling()

    with pytest.raises(RunError, match=r"changed SimpleNamespace\.count once too often"):
        Captured(step, name="step")()


def test_a_profiler_goes_on_after_a_capture():
    with cProfile.Profile() as profile:
        Captured(torch.neg, name="step")(X)
        scaled(1, 2)
    assert scaled.__code__ in [entry.code for entry in profile.getstats()]
    assert sys.getprofile() is None


def test_odd_tensors_can_be_watched():
    layer = nn.LazyLinear(2)
    layer.adjacency = torch.eye(2).to_sparse()
    step = Captured(layer, name="step")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The step runs eagerly")
        results = [step(X) for _ in range(3)]
    torch.testing.assert_close(results, [layer(X)] * 3)


def test_another_generator_takes_effect():
    holder = SimpleNamespace(generator=None)
    step = Captured(lambda: torch.rand(2, generator=holder.generator), name="s")
    for seed in (1, 2):
        holder.generator = torch.Generator().manual_seed(seed)
        assert torch.equal(step(), torch.rand(2, generator=torch.Generator().manual_seed(seed)))


def test_a_loss_is_watched_down_to_its_second_critic():
    actor = TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"])
    keys = ["observation", "action"]
    critics = [ValueOperator(MLP(4, 1, num_cells=[4], dropout=0.1), keys) for _ in range(2)]
    loss = TD3Loss(actor, critics, bounds=(-1, 1))
    step = Captured(lambda: loss.q_values(make_batch(1).set("action", X[:, :1])), name="step")
    step()
    assert step.variants[0].guard.holds()
    critics[1].module[1].p = 0.5
    assert not step.variants[0].guard.holds()
