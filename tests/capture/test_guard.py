import logging
import warnings
from collections import deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, interaction_type, set_interaction_type
from torch import nn
from torchrl.modules import MLP, ValueOperator

from modularl_td3 import TD3Loss
from modularl_td3.capture import Captured, captured
from modularl_td3.capture.guard import Guard

pytestmark = pytest.mark.usefixtures("no_compiler")


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@dataclass(slots=True)
class Slotted:
    gain: float


def scaled(x, by):
    return x * by


def closure(by):
    def change(new):
        nonlocal by
        by = new

    return (lambda x: x * by), change


class Net(nn.Module):
    unwatched_attributes = ("updates",)

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.number, self.array = np.float32(2), np.array([1.5, 2], np.float32)
        self.pair, self.gains, self.table = (1.5, (2, 3)), [1.5], {"a": {"b": 2.0}}
        self.act, self.partial = torch.sin, partial(scaled, by=2.0)
        self.closure, self.change_closure = closure(2.0)
        self.plain = Plain(members=[nn.LeakyReLU(0.5)], shift=torch.ones(2), slotted=Slotted(2.0))
        self.entries = TensorDict(shift=torch.ones(2)).lock_()
        self.calls, self.recent, self.history = [], deque([0], maxlen=1), []
        self.updates, self.logger = 0, logging.getLogger("net")

    def forward(self, x):
        self.calls.append(None)
        self.recent.append(object())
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
    "function": assign("act", torch.tanh),
    "partial": assign("partial", partial(scaled, by=3.0)),
    "partial's keyword": lambda net: net.partial.keywords.update(by=3.0),
    "closure": lambda net: net.change_closure(3.0),
    "module in an object": lambda net: setattr(net.plain.members[0], "negative_slope", 0.1),
    "tensor in an object": assign("plain.shift", torch.zeros(2)),
    "slot": assign("plain.slotted.gain", 3.0),
    "TensorDict's entry": lambda net: net.entries.unlock_().set("shift", torch.zeros(2)),
    "tensor hook": lambda net: net.layer.weight.register_hook(lambda grad: 2 * grad),
    "backward hook": lambda net: net.layer.register_full_backward_pre_hook(
        lambda _, grads: (2 * grads[0],)
    ),
}
HARMLESS = {
    "equal number": lambda net: setattr(net, "number", np.float32(2)),
    "equal array": lambda net: setattr(net, "array", net.array.copy()),
    "equal dict": lambda net: setattr(net, "table", {"a": {"b": float("2")}}),
    "equal partial": lambda net: setattr(net, "partial", partial(scaled, by=2.0)),
    "equal object": lambda net: setattr(net.plain, "slotted", Slotted(2.0)),
    "unwatched": lambda net: setattr(net, "updates", net.updates + 1),
    "TensorDict's cache": lambda net: net.entries.flatten_keys(),
    "library's object": lambda net: net.logger.setLevel(net.logger.level + 1),
    "emptied log": lambda net: setattr(net, "recent", deque([0], maxlen=1)),
}
X = torch.tensor([[0.3, -0.7]])


@pytest.fixture
def net():
    return Net()


@pytest.fixture
def step(net):
    step = Captured(net, name="step", watch=[net])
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


@pytest.mark.parametrize("change", HARMLESS)
def test_a_harmless_change_keeps_the_graph(net, step, change):
    HARMLESS[change](net)
    step(X)
    assert len(net.calls) == 2


def test_a_removed_hook_stops_acting(net, step):
    old = step(X)
    with net.layer.weight.register_hook(lambda grad: 2 * grad):
        torch.testing.assert_close(step(X), 2 * old)
    torch.testing.assert_close(step(X), old)


def test_a_log_kept_from_outside_costs_one_trace_and_no_compilation(net, step, monkeypatch):
    monkeypatch.setattr(captured, "build_program", None)
    for count in range(30):
        net.history.append(count)
        step(X)
    assert len(net.calls) == 4


def test_a_log_of_tensors_does_not_stop_the_capture():
    holder = SimpleNamespace(log=[], total=torch.zeros(()))
    step = Captured(lambda: holder.log.append(holder.total.add_(1) + 0), name="s", watch=[holder])
    for _ in range(6):
        step()
    assert (holder.total, len(holder.log), step.enabled) == (6, 3, True)


def test_what_a_first_call_sets_up_is_not_taken_back():
    holder = SimpleNamespace(ready=False, total=torch.zeros(()))

    def count():
        if not holder.ready:
            holder.ready = bool(holder.total.fill_(10) is not None)
        return holder.total.add_(1).clone()

    step = Captured(count, name="step", watch=[holder])
    assert [step().item() for _ in range(3)] == [11, 12, 13]


def test_an_attribute_that_keeps_changing_is_named(net, step, monkeypatch):
    monkeypatch.setattr(captured, "MOST_VARIANTS", 1)
    net.plain.epoch = 1
    with pytest.warns(UserWarning, match=r"Net\.plain\.epoch.*unwatched_attributes"):
        step(X)
    step.enabled = True


def test_an_optimiser_matters_only_to_the_step_that_uses_it():
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.data.zero_()
    layer.weight.grad = torch.ones(1, 1)
    layer.optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    layer.scheduler = torch.optim.lr_scheduler.StepLR(layer.optimizer, 10, gamma=0.5)
    traces = []
    descend = Captured(
        lambda: traces.append("descend") or layer.optimizer.step(), name="step", watch=[layer]
    )
    predict = Captured(lambda x: traces.append("predict") or layer(x), name="step", watch=[layer])
    for _ in range(30):
        descend()
        layer.scheduler.step()
        prediction = predict(torch.ones(1))
    assert prediction == -(10 + 5 + 2.5)
    assert (traces.count("descend"), traces.count("predict")) == (6, 2)


def test_global_settings_take_effect():
    layer = nn.Linear(2, 2)
    step = Captured(lambda x: layer(x) + (interaction_type() == "mode"), name="s", watch=[layer])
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


def test_a_huge_graph_is_not_entered_and_hides_nothing_near(net):
    chain = None
    for _ in range(50_000):
        chain = [chain]
    net.a_chain, net.data = chain, list(range(10**6))
    guard = Guard([net])
    assert len(guard.key) < 6000
    net.plain.members[0].negative_slope = 0.1
    assert not guard.holds()


def test_odd_tensors_can_be_watched():
    layer = nn.LazyLinear(2)
    layer.adjacency = torch.eye(2).to_sparse()
    step = Captured(layer, name="step", watch=[layer])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The step runs eagerly")
        results = [step(X) for _ in range(3)]
    torch.testing.assert_close(results, [layer(X)] * 3)


def test_another_generator_takes_effect():
    holder = SimpleNamespace(generator=None)
    step = Captured(lambda: torch.rand(2, generator=holder.generator), name="s", watch=[holder])
    for seed in (1, 2):
        holder.generator = torch.Generator().manual_seed(seed)
        assert torch.equal(step(), torch.rand(2, generator=torch.Generator().manual_seed(seed)))


def test_a_loss_is_watched_down_to_its_second_critic():
    actor = TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"])
    keys = ["observation", "action"]
    critics = [ValueOperator(MLP(4, 1, num_cells=[4], dropout=0.1), keys) for _ in range(2)]
    guard = Guard([TD3Loss(actor, critics, bounds=(-1, 1))])
    assert guard.holds()
    critics[1].module[1].p = 0.5
    assert not guard.holds()
