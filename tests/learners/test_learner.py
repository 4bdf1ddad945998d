"""`Learner` and `Phase`, on losses that the package knows nothing of."""

import copy
from functools import partial

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl import objectives
from torchrl.data import Bounded
from torchrl.modules import MLP, Actor, ProbabilisticActor, TanhNormal, ValueOperator

from modularl_td3 import InputError, PrioritizedSampler
from modularl_td3.learners.learner import Learner
from modularl_td3.objectives.phase import Phase
from tests.learners.test_batches import GRUActor
from tests.learners.test_td3 import is_compiled, make_buffer, update_alike
from tests.objectives.parts import same_noise
from tests.reference_td3 import HIGH, LOW, make_batch

pytestmark = pytest.mark.filterwarnings("error:.*(eagerly|No phase)")
SPEC = Bounded(LOW, HIGH)


def mlp(inputs, outputs):
    return MLP(inputs, outputs, num_cells=[8])


def critic():
    return ValueOperator(mlp(5, 1), ["observation", "action"])


def stochastic_actor():
    network = nn.Sequential(mlp(3, 4), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=SPEC,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": LOW, "high": HIGH},
        return_log_prob=True,
    )


LOSSES = {
    "DDPG": lambda: objectives.DDPGLoss(Actor(mlp(3, 2)), critic(), delay_actor=True),
    "TD3+BC": lambda: objectives.TD3BCLoss(Actor(mlp(3, 2)), critic(), action_spec=SPEC),
    "SAC": lambda: objectives.SACLoss(stochastic_actor(), critic()),
    "IQL": lambda: objectives.IQLLoss(stochastic_actor(), critic(), ValueOperator(mlp(3, 1))),
    "CrossQ": lambda: objectives.CrossQLoss(stochastic_actor(), critic()),
}


class PlainLoop:
    """What TorchRL's own scripts do with such a loss."""

    def __init__(self, loss, *, lr, tau):
        self.loss, self.adam = loss, torch.optim.Adam(loss.parameters(), lr=lr)
        has_targets = any(name.startswith("target_") for name, _ in loss.named_children())
        self.targets = objectives.SoftUpdate(loss, tau=tau) if has_targets else None

    def update(self, batch):
        self.adam.zero_grad()
        sum(value for name, value in self.loss(batch).items() if name.startswith("loss")).backward()
        self.adam.step()
        if self.targets is not None:
            self.targets.step()


@pytest.mark.compiles
@pytest.mark.parametrize("name", LOSSES)
def test_torchrls_losses_compile_and_match_their_plain_loops(name):
    def seeded_loss():
        torch.manual_seed(1)
        return LOSSES[name]()

    options = {"lr": 1e-2, "tau": 0.1}
    learner, plain = Learner(seeded_loss(), **options), PlainLoop(seeded_loss(), **options)
    update_alike(learner, plain, times=5)
    assert is_compiled(learner)
    assert_close(learner.loss.state_dict(), plain.loss.state_dict(), atol=2e-5, rtol=1e-4)
    assert not torch.equal(next(learner.loss.parameters()), next(seeded_loss().parameters()))
    Learner(seeded_loss()).load_state_dict(learner.state_dict())


@pytest.mark.compiles
@pytest.mark.parametrize("name", ["DDPG", "TD3+BC"])
def test_a_loaded_learner_goes_on_bit_for_bit(name):
    going_on, loaded = Learner(LOSSES[name]()), Learner(LOSSES[name]())
    batch = make_batch()
    for _ in range(2):
        going_on.update(batch.clone())
    loaded.load_state_dict(going_on.state_dict())
    for learner in going_on, loaded:
        torch.manual_seed(0)
        learner.update(batch.clone())
    assert_close(loaded.state_dict(), going_on.state_dict(), rtol=0, atol=0)


class Point(nn.Module):
    def __init__(self):
        super().__init__()
        self.x, self.y = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
        self.register_buffer("copy_of_x", torch.zeros(()))

    def phases(self):
        return [
            Phase("x", lambda batch: -self.x, [self.x], lr=0.5),
            Phase(
                "y", lambda batch: (self.y, {"rows": len(batch), "x": self.x}), [self.y], every=2
            ),
            Phase("copy", every=3, after=lambda: self.copy_of_x.copy_(self.x)),
        ]


@pytest.mark.parametrize("compile", [False, True])
def test_each_phase_runs_when_it_is_due_and_reports(compile, no_compiler):
    point = Point()
    learner = Learner(point, lr=0.1, compile=compile)
    metrics = [learner.update(make_batch()).to_dict() for _ in range(4)]
    # With a constant gradient, each step of Adam is its learning rate.
    assert [point.x.item(), point.y.item(), point.copy_of_x] == pytest.approx([2, -0.2, 1.5])
    assert metrics[2] == pytest.approx({"loss_x": -1})
    assert metrics[3] == pytest.approx({"loss_x": -1.5, "loss_y": -0.1, "rows": 12, "x": 2})

    twin = copy.deepcopy(point)
    loaded = Learner(twin, lr=0.1, compile=compile)
    loaded.load_state_dict(learner.state_dict())
    loaded.lr = 1.0
    update_alike(loaded, times=2)
    assert [twin.x.item(), twin.y.item(), twin.copy_of_x] == pytest.approx([4, -1.2, 4])


def test_a_weight_that_no_phase_trains_is_warned_of_once():
    point = Point()
    learner = Learner(point, phases=point.phases()[:1], compile=False)
    with pytest.warns(UserWarning, match="No phase trains the weight y") as caught:
        update_alike(learner, times=3)
    assert len(caught) == 1


def test_a_layer_that_torchrls_loss_would_not_train_is_named():
    actor = Actor(mlp(3, 2))
    learner = Learner(objectives.DDPGLoss(actor, critic()), compile=False)
    learner.update(make_batch())
    actor.module[2] = nn.Linear(8, 2)
    for _ in range(2):
        with pytest.raises(InputError, match="of actor_network was replaced"):
            learner.update(make_batch())


def test_freezing_a_critic_that_torchrls_loss_has_copied_is_named():
    learner = Learner(LOSSES["SAC"](), compile=False)
    learner.loss.qvalue_network.requires_grad_(False)
    with pytest.raises(InputError, match="trains copies of it"):
        learner.update(make_batch())


@pytest.mark.parametrize("name", ["DDPG", "SAC"])
def test_a_copy_of_a_learner_trains_its_own_networks(name):
    learner = Learner(LOSSES[name](), compile=False)
    twin, before = copy.deepcopy(learner), copy.deepcopy(learner.loss.actor_network.state_dict())
    same_noise(partial(update_alike, twin, times=2))
    assert_close(learner.loss.actor_network.state_dict(), before)
    update_alike(learner, times=2)
    assert_close(twin.loss.actor_network.state_dict(), learner.loss.actor_network.state_dict())


def one_phase(objective=lambda batch: batch["action"].sum(), **options):
    point = Point()
    options = {"name": "x", "weights": [point.x]} | options
    return Learner(point, phases=[Phase(objective=objective, **options)], compile=False)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Learner(Point(), phases=[]), "one Phase or more"),
        (lambda: Learner(Point(), phases=Point().phases() * 2), "named 'x', which is taken"),
        (lambda: one_phase(name="loss"), "named 'loss'"),
        (lambda: one_phase(weights=None), "needs weights"),
        (lambda: one_phase(every=0), "every is 0"),
        (lambda: one_phase(None), "has no objective, so leave weights out"),
        (lambda: one_phase(scheduler=object()), "leave scheduler out"),
        (lambda: one_phase(optimizer=torch.optim.SGD(Point().parameters())), "leave weights out"),
        (lambda: one_phase(lambda batch: batch["action"]).update(make_batch()), r"\[12, 2\]"),
        (lambda: one_phase(lambda batch: batch).update(make_batch()), "Name what it should"),
        (lambda: setattr(one_phase(), "compile", True), "Build a new one"),
        (
            lambda: one_phase().learn(
                make_buffer(sampler=PrioritizedSampler(64, alpha=1, beta=1)), 1
            ),
            "no priorities",
        ),
        (lambda: setattr(one_phase(), "tau", 2), "tau is 2"),
        (lambda: setattr(one_phase(), "tau", 0.5), "tau has no effect"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises(InputError, match=message):
        action()


def two_phases(point, **declared):
    return [
        Phase("x", lambda _: -4 * point.x, [point.x], **declared),
        Phase("y", lambda _: point.y + 3 * point.y, [point.y]),
    ]


def test_each_phase_takes_its_own_options():
    point = Point()
    point.y.data.fill_(8)
    learner = Learner(
        point,
        phases=two_phases(point),
        optimizer={"x": torch.optim.SGD([point.x], lr=1)},
        max_grad_norm={"x": 2},
        lr={"y": 0.5},
        weight_decay={"y": 0.25},
        decoupled_weight_decay=True,
        compile=False,
    )
    learner.update(make_batch())
    assert [point.x.item(), point.y.item()] == pytest.approx([2, 8 * (1 - 0.5 * 0.25) - 0.5])
    learner.lr, learner.max_grad_norm = {"y": 0}, {"x": None}
    learner.update(make_batch())
    assert [point.x.item(), point.y.item()] == pytest.approx([6, 6.5])
    assert learner.max_grad_norm == {"x": None, "y": None}


@pytest.mark.parametrize(
    ("declared", "given", "message"),
    [
        ({}, {"lr": {"z": 1}}, r"lr names the phase 'z'.*\['x', 'y'\]"),
        ({"lr": 0.1}, {"lr": {"x": 0.2}}, "declares lr=0.1 for its x phase"),
        ({"weight_decay": 0.1}, {"weight_decay": 0.0}, "declares weight_decay=0.1"),
        ({"eps": 1e-8}, {"eps": 1e-4}, "declares eps=1e-08"),
    ],
)
def test_an_option_that_conflicts_is_named(declared, given, message):
    point = Point()
    with pytest.raises(InputError, match=message):
        Learner(point, phases=two_phases(point, **declared), **given)


@pytest.mark.parametrize("kind", [None, torch.optim.Adam, torch.optim.Adagrad])
@pytest.mark.parametrize("compile", [False, True])
def test_after_a_reset_an_optimiser_steps_as_a_new_one(kind, compile, no_compiler):
    point = Point()
    phases = [Phase(k, lambda _, w=w: (w - 1) ** 2, [w]) for k, w in point.named_parameters()]
    own = kind and {k: kind([w], lr=0.25) for k, w in point.named_parameters()}
    learner = Learner(
        point, phases=phases, optimizer=own, lr=None if own else 0.25, compile=compile
    )
    update_alike(learner, times=3)
    before = point.x.item()
    learner.reset_optimizers("x")
    learner.update(make_batch())
    assert point.x.item() - before == pytest.approx(0.25)  # as each of these begins
    assert point.y.item() - before < 0.24
    with pytest.raises(InputError, match="names the phase 'z'"):
        learner.reset_optimizers("z")


def test_torchrls_loss_compiles_with_a_recurrent_layer(no_compiler):
    actor = Actor(GRUActor())
    learner = Learner(objectives.DDPGLoss(actor, critic(), delay_actor=True))
    for _ in range(4):
        learner.update(make_batch(4, 5))
    assert is_compiled(learner)
