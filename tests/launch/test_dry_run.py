"""What is wrong with a user's recipe or parts is named before a folder is made."""

from dataclasses import replace
from functools import partial

import gymnasium as gym
import pytest
import torch
from gymnasium.spaces import Box, Dict
from tensordict.nn import TensorDictModule
from torch import nn

import modularl_td3 as td3
from modularl_td3.recipes.catalog import RECIPES
from modularl_td3.storage.settings_file import read_settings
from tests.recipes import own
from tests.recipes.runs import TINY, TINY_REPLAY, Walk, assert_same_run

SETTINGS = {name: value for name, value in TINY_REPLAY.items() if name != "hidden_sizes"}
OWN = {"actor": own.actor, "critic": own.critic}
SHARED = nn.Linear(3, 1)


@pytest.fixture
def train(tmp_path):
    def run(env="Pendulum-v1", out="run", **settings):
        return td3.train(env, out=tmp_path / out, **SETTINGS | {"steps": 40} | settings)

    return run


def module(build, reads=("observation",), writes=("action",)):
    return lambda architecture: TensorDictModule(build(), [*reads], [*writes])


def critic(outputs=1, reads=("observation", "action"), writes=("state_action_value",)):
    return module(lambda: own.Joined(4, outputs), reads, writes)


def two_entries():
    space = Dict(seen=Box(0, 99, (1,)), secret=Box(0, 99, (1,)))
    return gym.wrappers.TransformObservation(Walk(), lambda x: {"seen": x, "secret": x}, space)


class BareValue(td3.TD3Loss):
    def value_loss(self, tensordict):
        return tensordict["bonus"]


class Thrifty(td3.TD3Loss):
    def __init__(self, *networks, effort=0.1, **options):
        super().__init__(*networks, **options)


class Growing(td3.TD3Loss):
    def value_loss(self, tensordict):
        self.register_buffer("late", torch.zeros(()))
        return super().value_loss(tensordict)


class NoLearner(td3.OffPolicyRecipe):
    def make_learner(self, actor, architecture, action_spec):
        return td3.TD3Loss(actor, self.make_critic(architecture), action_spec=action_spec)


class Forgetful(td3.OffPolicyRecipe):
    """Builds its critic itself, and reads neither lr nor tau."""

    def make_learner(self, actor, architecture, action_spec):
        loss = td3.TD3Loss(actor, td3.make_critic(architecture), action_spec=action_spec)
        return td3.TD3Learner(loss, batch_size=self.batch_size, compile=self.compile)


class OtherActor(Forgetful):
    def make_learner(self, actor, architecture, action_spec):
        return super().make_learner(td3.make_actor(architecture), architecture, action_spec)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"actor": nn.Linear(3, 1)}, "an object of class Linear, but must be the function"),
        ({"actor": lambda: None}, r"calls the actor .* with \(Architecture\)"),
        ({"loss": partial(Thrifty, efort=1)}, r"argument 'efort'.* Did you mean 'effort'\?"),
        ({"loss": partial(Thrifty, colour=1)}, "unexpected keyword argument 'colour'"),
        ({"loss": Thrifty, "recipe": "td3-modern"}, "as the loss of td3-modern does"),
        ({"loss": Thrifty, "effort": 1}, "argument of your loss, bind it with functools.partial"),
        ({"loss": "__main__:InScript"}, "Only the script that defines it"),
        ({"actor": lambda _: nn.Linear(3, 1)}, "returned a Linear, but must return a TensorDict"),
        ({"actor": module(lambda: nn.LazyLinear(1))}, "has lazy layers"),
        ({"actor": module(lambda: SHARED)}, "same weights at every call"),
        ({"actor": module(lambda: nn.Linear(3, 1), reads=["obs"])}, "gets only 'observation'"),
        ({"actor": module(lambda: nn.Linear(3, 1), writes=["out"])}, "must write 'action'"),
        ({"actor": module(lambda: nn.Linear(4, 1))}, r"observation \[7, 3\].*7x3 and 4x1"),
        ({"actor": module(lambda: nn.Linear(3, 2))}, r"shape \[7, 2\] .* must be \[7, 1\]"),
        ({"critic": critic(outputs=2)}, r"shape \[7, 2\] .* must be \[7, 1\]"),
        ({"critic": critic(reads=["observation"])}, "does not read 'action'"),
        ({"critic": critic(writes=["state_value"])}, "must write 'state_action_value'"),
        ({"critic": critic(), "recipe": "fast-td3"}, r"with \(Architecture, outputs=\)"),
        ({"critic": critic(), "recipe": "dqn"}, "critic does not apply to dqn"),
        ({"actor": td3.make_actor, "recipe": "dqn", "env": "CartPole-v1"}, "continuous actions"),
        ({"loss": partial(own.Reporting, wieght=1)}, "Did you mean 'weight'"),
        ({"loss": partial(own.Reporting, gamma=0.5)}, "binds gamma, which td3 passes"),
        ({"loss": own.Reporting, "recipe": "fast-td3"}, "unexpected keyword argument 'atoms'"),
        ({"loss": lambda *networks, **options: None}, "loss is a"),
        ({"loss": BareValue}, r"test_dry_run.py, line \d+. KeyError: .*bonus"),
        ({"loss": partial(own.Reporting, name="episodes")}, "scalar 'episodes', but the run has"),
        ({"loss": Growing}, r'(?s)could not be resumed.*Growing.*"late"'),
        ({"recipe": td3.TD3Loss}, "or a subclass of Recipe"),
        ({"recipe": td3.TD3Recipe()}, "an instance of TD3Recipe"),
        ({"recipe": td3.OffPolicyRecipe}, "has no make_learner"),
        ({"recipe": NoLearner}, "returned a TD3Loss. Return a Learner"),
        ({"recipe": OtherActor}, "holds no weight of the actor"),
        ({"recipe": Forgetful, "critic": own.critic}, "never calls self.critic"),
        (OWN | {"recurrent": "gru"}, "recurrent is gru, but the actor of td3 writes no state"),
        (
            {"env": two_entries, "actor_keys": "seen"}
            | {"actor": module(lambda: own.Joined(2, 1), reads=["seen", "secret"])},
            "reads 'secret', but gets only 'seen', as actor_keys says",
        ),
        (
            {"env": two_entries, "critic_keys": ["seen", "secret"]}
            | {"critic": critic(reads=["seen", "action"])},
            "critic_keys has 'secret', which the critic .* does not read",
        ),
    ],
)
def test_a_fault_is_named_before_a_folder_is_made(settings, message, train, tmp_path):
    with pytest.raises(td3.InputError, match=message):
        train(**settings)
    assert not any(tmp_path.iterdir())


class Remembering(nn.Linear):
    state = 0

    def forward(self, observation):
        self.state = super().forward(observation) + self.state
        return self.state


@pytest.mark.parametrize(
    "part",
    [
        {"actor": module(lambda: nn.GRU(3, 1), writes=["action", "_"])},
        {"actor": module(lambda: Remembering(3, 1))},
    ],
)
def test_a_state_outside_the_tensordict_is_named(part, train):
    with pytest.raises(td3.InputError, match=r"as if recurrent.*GRUModule"):
        train(**part)


@pytest.mark.filterwarnings("error:.*no effect")
@pytest.mark.parametrize("recipe", ["td3", "fast-td3"])
def test_a_run_whose_networks_ignore_its_preset_can_be_repeated(recipe, train, tmp_path):
    first = train(**OWN, recipe=recipe, preset=True, num_envs=2, normalize=False)
    again = td3.train(**read_settings(first.path / "settings.toml"), out=tmp_path / "again")
    assert_same_run(again.path, first.path)


@pytest.mark.filterwarnings("error:.*no effect")
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("td3", {"actor": td3.make_actor, "n_steps": 3, "replay": "lap", "normalize": True}),
        ("td3-memories", {"critic": td3.make_critic, "history": 2, "history_size": 8}),
        ("dqn", {"actor": td3.make_q_network, "env": "CartPole-v1", "activation": "elu"}),
        ("ppo-transformer", {"actor": td3.make_categorical_actor, "env": "CartPole-v1"}),
    ],
)
def test_the_trial_leaves_no_trace_in_the_run(recipe, settings, tmp_path):
    role, built_in = next(iter(settings.items()))
    tiny = TINY if recipe == "ppo-transformer" else TINY_REPLAY | {"recent_updates_per_step": 0}
    settings = tiny | {"env": "Pendulum-v1", "recipe": recipe, "steps": 40} | settings
    td3.train(**settings, out=tmp_path / "plain")
    td3.train(**settings | {role: lambda a: built_in(a)}, out=tmp_path / "tried")
    assert_same_run(tmp_path / "tried", tmp_path / "plain")


def test_the_trial_leaves_a_users_own_module_as_it_was(tmp_path):
    pretrained = nn.Linear(3, 1)
    before = pretrained.weight.detach().clone()

    class Guided(td3.TD3Loss):
        def __init__(self, *networks, **options):
            super().__init__(*networks, **options)
            self.guide = pretrained

        def value_loss(self, batch):
            loss, about = super().value_loss(batch)
            return loss + self.guide(batch["observation"]).mean(), about

    with pytest.warns(UserWarning, match="Nothing will be learned"):
        td3.train("Pendulum-v1", **TINY_REPLAY, loss=Guided, steps=20, out=tmp_path)
    assert torch.equal(pretrained.weight, before)


def test_a_privileged_critic_observes_more_than_the_policy(train):
    run = train(two_entries, **OWN, actor_keys=["seen"])
    assert run.policy.in_keys == ["seen"]
    assert {*run.learner.loss.qvalue_network.in_keys} == {"seen", "secret", "action"}


def test_a_loss_may_bring_its_own_target_noise(train):
    noise = TensorDictModule(torch.zeros_like, ["action"], ["action"])
    run = train(loss=partial(td3.TD3Loss, target_noise=noise))
    assert run.learner.loss.target_noise is noise


class EveryThird(td3.TD3Loss):
    def phases(self):
        critic, actor = super().phases()
        return [critic, replace(actor, every=3)]


def test_a_delay_that_a_loss_declares_holds_unless_another_is_given(train):
    run = train(loss=EveryThird)
    assert td3.resume(run.path, steps=60).learner.policy_delay == 3
    with pytest.raises(td3.InputError, match=r"declares every=3 .* is given 2"):
        train(loss=EveryThird, policy_delay=2, out="given")


class Declaring(td3.TD3Loss):
    def phases(self):
        critic, actor = super().phases()
        adam = {"betas": (0.5, 0.9), "eps": 0.01, "decoupled_weight_decay": True}
        return [replace(critic, weight_decay=0.25, max_grad_norm=3, **adam), actor]


def test_the_options_that_a_loss_declares_hold_in_a_run_and_in_its_resume(train):
    resumed = td3.resume(train(loss=Declaring).path, steps=60)
    critic, actor = resumed.learner.phases
    assert (critic.weight_decay, critic.max_grad_norm, critic.eps) == (0.25, 3, 0.01)
    assert not (actor.weight_decay or actor.max_grad_norm or actor.decoupled_weight_decay)


@pytest.mark.parametrize(
    "given",
    [
        {"critic_weight_decay": 0},
        {"critic_max_grad_norm": 0},
        {"optimizer": "adam"},
        {"adam_eps": 1e-8},
        {"adam_betas": (0.9, 0.999)},
    ],
)
def test_a_given_setting_never_loses_silently_to_the_loss_though_it_equals_the_default(
    train, given
):
    with pytest.raises(td3.InputError, match="Set it in one place"):
        train(loss=Declaring, **given)


class Descending(td3.TD3Loss):
    def phases(self):
        return [
            replace(phase, optimizer=torch.optim.SGD(phase.weights(), 0.01), weights=None)
            for phase in super().phases()
        ]


def test_a_loss_with_its_own_optimizers_resumes_but_takes_no_lr_not_even_the_default(train):
    assert td3.resume(train(loss=Descending).path, steps=60).step == 60
    with pytest.raises(td3.InputError, match="leave lr out"):
        train(loss=Descending, lr=3e-4, out="given")


def test_td7_runs_the_phases_of_a_subclass(train):
    class Slower(RECIPES["td7"]):
        def phases(self, loss):
            critic, actor, targets = super().phases(loss)
            return [critic, replace(actor, every=5), targets]

    assert train(recipe=Slower).learner.policy_delay == 5


@pytest.mark.parametrize("option", ["batch_norm", "balance_action"])
def test_td7_refuses_what_its_networks_lack(train, option):
    with pytest.raises(td3.InputError, match=f"TD7's networks have no {option}"):
        train(recipe="td7", normalize=True, **{option: True})
