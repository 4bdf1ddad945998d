"""TD7 against the paper's equations, written here on lists of plain tensors."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import modularl_td3 as td3
from modularl_td3.modules.entries import Entry
from tests.reference_td3 import HIGH, LOW, make_batch

SHAPE = td3.Architecture(
    observations=(Entry("observation", (3,)),),
    action_shape=(2,),
    action_low=tuple(LOW.tolist()),
    action_high=tuple(HIGH.tolist()),
    hidden_sizes=(8, 8),
)


def layers_of(module):
    linear = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    return [[t.detach().clone().requires_grad_() for t in (a.weight, a.bias)] for a in linear]


def through(layers, activation, *parts):
    x = torch.cat(parts, 1)
    for weight, bias in layers[:-1]:
        x = activation(x @ weight.T + bias)
    return x @ layers[-1][0].T + layers[-1][1]


def unit(x):
    return x * x.shape[1] / x.norm(p=1, dim=1, keepdim=True)


def embed(nets, s):
    return unit(through(nets["f"], F.elu, s))


def policy(nets, s):
    raw = unit(through(nets["actor"][:1], None, s))
    return through(nets["actor"][1:], F.relu, raw, embed(nets, s)).tanh()


def values(nets, s, a):
    zs = embed(nets, s)
    zsa = through(nets["g"], F.elu, zs, a)
    critics = nets["q1"], nets["q2"]
    return [through(q[1:], F.elu, unit(through(q[:1], None, s, a)), zsa, zs) for q in critics]


def flat(*networks):
    return [tensor for layers in networks for layer in layers for tensor in layer]


class PlainTD7:
    def __init__(self, modules, cloning):
        self.nets = {name: layers_of(module) for name, module in modules.items()}
        self.target, self.live = copy.deepcopy(self.nets), copy.deepcopy(self.nets)
        self.trained = {
            "encoders": flat(self.live["f"], self.live["g"]),
            "critics": flat(self.nets["q1"], self.nets["q2"]),
            "actor": flat(self.nets["actor"]),
        }
        self.adam = {name: torch.optim.Adam(ws, lr=0.01) for name, ws in self.trained.items()}
        self.cloning, self.count, self.seen, self.limits = cloning, 0, [], (0, 0)

    def descend(self, name, loss):
        self.adam[name].zero_grad()
        loss.backward(inputs=self.trained[name])
        self.adam[name].step()

    def update(self, batch):
        s, after = batch["observation"], batch["next", "observation"]
        a = 2 * (batch["action"] - LOW) / (HIGH - LOW) - 1
        self.count += 1
        guess = through(self.live["g"], F.elu, embed(self.live, s), a)
        self.descend("encoders", F.mse_loss(guess, embed(self.live, after).detach()))

        noise = (0.2 * torch.randn_like(a)).clamp(-0.5, 0.5)
        next_a = (policy(self.target, after) + noise).clamp(-1, 1)
        next_q = torch.minimum(*values(self.target, after, next_a)).clamp(*self.limits)
        y = (batch["next", "reward"] + 0.99 * ~batch["next", "terminated"] * next_q).detach()
        self.seen += y.flatten().tolist()
        qs = values(self.nets, s, a)
        self.descend("critics", sum(F.huber_loss(q, y) for q in qs))

        if self.count % 2 == 0:
            chosen = policy(self.nets, s)
            q = torch.cat(values(self.nets, s, chosen))
            pull = self.cloning * q.abs().mean().item() * F.mse_loss(chosen, a)
            self.descend("actor", pull - q.mean())
        if self.count % 3 == 0:
            self.target = copy.deepcopy(self.nets)
            self.nets |= {name: copy.deepcopy(self.live[name]) for name in "fg"}
            self.limits = min(self.seen), max(self.seen)
        return torch.maximum(*((q - y).abs() for q in qs)).detach().squeeze(1)


def build(shape=SHAPE, **options):
    actor, encoder = td3.make_td7_actor(shape), td3.make_td7_encoder(shape)
    critics = [td3.make_td7_critic(shape) for _ in range(2)]
    if td3.share_encoders(actor, *critics):
        options["shared_learns_from"] = "critics"
    loss = td3.TD7Loss(actor, critics, pair_encoder=encoder, bounds=(LOW, HIGH), **options)
    modules = {"f": actor[0], "g": encoder, "actor": actor[1], "q1": critics[0], "q2": critics[1]}
    return loss, modules


class OwnLoop:
    def __init__(self, loss):
        self.loss, self.count = loss, 0
        sides = loss.critic_parameters(), loss.actor_parameters()
        self.optimizers = [torch.optim.Adam(weights, lr=0.01) for weights in sides]

    def update(self, batch):
        self.count += 1
        methods = [self.loss.value_loss, self.loss.actor_loss][: 2 - self.count % 2]
        for method, optimizer in zip(methods, self.optimizers, strict=False):
            optimizer.zero_grad()
            method(batch)[0].backward()
            optimizer.step()
        if self.count % 3 == 0:
            self.loss.update_targets()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("cloning", [0, 0.7])
@pytest.mark.parametrize(
    "way", ["eager", "own loop", pytest.param("compiled", marks=pytest.mark.compiles)]
)
def test_updates_match_the_plain_implementation(way, cloning):
    loss, modules = build(target_every=3, cloning=cloning)
    plain = PlainTD7(modules, cloning)
    compile = way == "compiled"
    learner = OwnLoop(loss) if way == "own loop" else td3.Learner(loss, lr=0.01, compile=compile)
    for update in range(10):  # the encoders pass through all three places
        batch = make_batch()
        batch["next", "reward"] *= 0.03 if update < 3 else 3  # a narrow range first, so it clips
        torch.manual_seed(update)
        errors = plain.update(batch)
        torch.manual_seed(update)
        learner.update(batch)
        assert_close(batch["td_error"].sqrt(), errors, atol=1e-4, rtol=1e-4)
    for name, module in modules.items():
        assert_close(layers_of(module), plain.nets[name], atol=2e-4, rtol=0)
    assert_close(
        layers_of(loss.live_encoders), plain.live["f"] + plain.live["g"], atol=2e-4, rtol=0
    )
    assert loss.value_range.tolist() == pytest.approx(plain.limits, abs=1e-4)


def test_nan_after_a_terminal_step_is_harmless():
    batch = make_batch()
    batch["next", "terminated"][0], batch["next", "observation"][0] = True, torch.nan
    loss, _ = build()
    td3.Learner(loss, compile=False).update(batch)
    assert all(weight.isfinite().all() for weight in loss.parameters())


def test_what_follows_a_terminal_step_stays_out_of_the_statistics():
    batch = make_batch()
    batch["next", "terminated"][0], batch["next", "observation"][0] = True, 1e30
    loss, _ = build(replace(SHAPE, normalize=True))
    loss.value_loss(batch)
    live = loss.live_encoders[0].module.observe.encoder
    assert_close(live.mean, batch["observation"].mean(0))
    assert live.training


def test_a_batch_in_eval_mode_does_not_widen_the_range_of_values():
    loss, batch = build()[0], make_batch()
    batch["next", "reward"].fill_(2)
    loss.value_loss(batch)
    batch["next", "reward"].fill_(50)
    loss.eval().value_loss(batch)
    loss.update_targets()
    assert loss.value_range.tolist() == [2, 2]


def test_a_loaded_actor_acts_the_same_after_the_next_copy():
    (loss, _), other, batch = build(), td3.make_td7_actor(SHAPE), make_batch()
    loss.actor_network.load_state_dict(other.state_dict())
    loss.adopt_actor()
    loss.update_targets()
    assert torch.equal(loss.actor_network(batch.copy())["action"], other(batch.copy())["action"])


def test_assigning_to_tau_is_refused():
    learner = td3.Learner(build()[0], compile=False)
    with pytest.raises(td3.InputError, match="tau has no effect"):
        learner.tau = 0.1


def test_policy_and_critics_share_a_cameras_encoder_and_the_embedding_has_its_own():
    camera = Entry("observation", (16, 16), "uint8")
    loss, modules = build(replace(SHAPE, observations=(camera,), encoder_channels=2))
    fixed, *shared = (modules[n].module.observe.cameras[0] for n in ("f", "actor", "q1", "q2"))
    assert shared == [shared[0]] * 3
    batch = make_batch()
    for side in batch, batch["next"]:
        side["observation"] = torch.randint(256, (len(batch), 16, 16), dtype=torch.uint8)
    before = copy.deepcopy([fixed, shared[0]])
    td3.Learner(loss, compile=False).update(batch)
    assert torch.equal(fixed.linear.weight, before[0].linear.weight)
    assert not torch.equal(shared[0].linear.weight, before[1].linear.weight)
    assert not any(weight is shared[0].linear.weight for weight in loss.actor_parameters())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tau": 0.01}, "tau has no effect .* target_every"),
        ({"layer_norm": True}, "no layer_norm"),
        ({"average_updates": 10}, "set judged_episodes to 0"),
        ({"actor": td3.make_actor}, "starts with the state encoder"),
    ],
)
def test_the_recipe_names_what_does_not_fit(settings, message, tmp_path):
    with pytest.raises(td3.InputError, match=message):
        td3.train("Pendulum-v1", recipe="td7", out=tmp_path / "run", **settings)
