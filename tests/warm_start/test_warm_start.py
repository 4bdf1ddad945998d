"""Runs that start from another's networks."""

import shutil
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from torchrl.objectives import DDPGLoss

from modularl_td3 import InputError, Learner, OffPolicyRecipe, load_policy, make_env, resume, train
from modularl_td3.cli import main
from modularl_td3.launch.resolve import resolve
from modularl_td3.policies.export import export
from modularl_td3.storage.settings_file import read_settings
from tests.launch.logs import TINY_OFFLINE, write_log
from tests.recipes import own
from tests.recipes.runs import CASES, ROOT, TINY_REPLAY, WINDOW, Walk, assert_same_run

SHAPELESS = {name: value for name, value in TINY_REPLAY.items() if name != "hidden_sizes"}
IDLE = {"steps": 20, "exploration_noise": 0}  # only the warm-up

pytestmark = pytest.mark.filterwarnings("ignore:Nothing will be learned")


class Plain(OffPolicyRecipe):
    def make_learner(self, actor, architecture, action_spec):
        loss = DDPGLoss(actor, self.make_critic(architecture))
        return Learner(loss, lr=self.lr, batch_size=self.batch_size, compile=False)


@pytest.fixture
def first(tmp_path):
    def run(env="Pendulum-v1", **settings):
        return train(env, out=tmp_path / "first", **TINY_REPLAY | {"steps": 60} | settings)

    return run


@pytest.fixture
def second(tmp_path):
    def run(env="Pendulum-v1", out="second", **settings):
        settings = SHAPELESS | {"steps": 60, "init_from": tmp_path / "first"} | settings
        return train(env, out=tmp_path / out, **settings)

    return run


def part(run, name):
    state = run.learner.loss.state_dict()
    return {key.removeprefix(name): value for key, value in state.items() if key.startswith(name)}


def assert_same_policy(one, other, env="Pendulum-v1"):
    actions = [make_env(env, seed=0).rollout(5, policy)["action"] for policy in (one, other)]
    assert torch.equal(*actions)


def test_the_shape_normalisation_and_networks_are_adopted(first, second):
    shape = {"hidden_sizes": (5, 6), "activation": "elu", "normalize": True, "layer_norm": True}
    earlier = first(**shape, **WINDOW, critic_hidden_sizes=(7,))
    run = second(**IDLE, seed=1, gamma=0.5, policy_noise=0.75, env_kwargs={"g": 5.0})
    assert_same_policy(run.policy, earlier.policy)
    for name in "actor_network_params", "qvalue_network_params":
        for copy in name, f"target_{name}":
            torch.testing.assert_close(part(run, copy), part(earlier, name), atol=0, rtol=0)
    assert (run.learner.loss.gamma, run.learner.loss.policy_noise) == (0.5, 0.75)


def test_the_earlier_policy_acts_in_place_of_random_actions(first, second):
    policy = first().policy
    rows = second(**IDLE).replay_buffer[:]
    torch.testing.assert_close(rows["action"], policy(rows["observation"]))


@pytest.mark.parametrize("recipe", ["td3", "td7", Plain])
def test_the_actor_stays_near_its_first_policy_whatever_the_loss(recipe, first, second):
    settings = {"recipe": recipe} | ({"judged_episodes": 0} if recipe == "td7" else {})
    earlier, distances = first(**settings, steps=20), []
    for updates in 1000, 0:
        hard = {"lr": 0.01, "updates_per_step": 1, "anchor_updates": updates}
        run = second(out=str(updates), **settings, **hard)
        states = run.replay_buffer[:].select("observation")
        moved = run.policy(states.copy())["action"] - earlier.policy(states.copy())["action"]
        distances.append(moved.square().mean().sqrt() / 2)
    assert distances[0] < 0.1 < 0.3 < distances[1]


@pytest.mark.compiles
@pytest.mark.filterwarnings("error:.*(eagerly|uncompiled)")
def test_the_anchor_compiles_and_lets_go(first, second):
    first(steps=20)
    runs = [second(out=str(c), compile=c, anchor_updates=1, steps=120) for c in (False, True)]
    torch.testing.assert_close(*(run.learner.state_dict() for run in runs), atol=1e-5, rtol=1e-3)


def test_workers_act_with_the_earlier_policy(first, second):
    policy = first(steps=20).policy
    rows = second(**IDLE, workers=1).replay_buffer[:]
    torch.testing.assert_close(rows["action"], policy(rows["observation"]))


@pytest.mark.parametrize(
    ("settings", "file"),
    [({}, "policy.td3"), ({"recipe": "ddpg"}, ""), ({"recipe": "fast-td3", "num_envs": 1}, "")],
)
def test_critics_that_are_missing_or_do_not_fit_start_afresh(settings, file, first, second, capsys):
    earlier = first()
    run = second(**IDLE | {"exploration_noise": 0.1}, init_from=earlier.path / file, **settings)
    assert_same_policy(run.policy, earlier.policy)
    assert "The critics start afresh" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", sorted(CASES.keys() - {"td3", "td3-dense", "td3-memories"}))
def test_every_recipe_goes_on_from_its_own_run(recipe, tmp_path, capsys):
    settings = CASES[recipe] | {"recipe": recipe}
    earlier = train(**settings, steps=80, out=tmp_path / "first")
    run = train(**settings, init_from=earlier.path, steps=4, seed=1, out=tmp_path / "second")
    assert "afresh" not in capsys.readouterr().err
    if recipe != "ppo-transformer":  # which learns from its first batch
        assert_same_policy(run.policy, earlier.policy, settings["env"])
    weights = [list(one.learner.loss.parameters()) for one in (run, earlier)]
    torch.testing.assert_close(*weights, atol=0.01, rtol=0)


def test_a_q_network_is_not_drowned_in_random_actions(tmp_path):
    train(**CASES["dqn"], recipe="dqn", steps=20, out=tmp_path)
    recipe = resolve({"env": "CartPole-v1", "recipe": "dqn", "init_from": tmp_path})
    assert recipe.epsilon == recipe.final_epsilon


def test_a_users_actor_comes_from_a_folder_but_never_from_a_policy_file(first, second):
    earlier = first(actor=partial(own.actor, width=3))
    assert_same_policy(second(**IDLE).policy, earlier.policy)
    file = earlier.path / "policy.td3"
    with pytest.raises(InputError, match=r"built by tests.recipes.own:actor\(width=3\).*as actor"):
        second(out="file", init_from=file)
    run = second(**IDLE, out="file", init_from=file, actor=partial(own.actor, width=3))
    assert_same_policy(run.policy, earlier.policy)


def test_a_stable_baselines_model_brings_its_actor_and_critics(second, tmp_path):
    sb3 = pytest.importorskip("stable_baselines3")
    widths = {"net_arch": {"pi": [5], "qf": [6, 7]}}
    model = sb3.TD3("MlpPolicy", "Pendulum-v1", buffer_size=10, policy_kwargs=widths, device="cpu")
    model.save(tmp_path / "model.zip")
    run = second(**IDLE, init_from=tmp_path / "model.zip")
    rows = run.replay_buffer[:]
    actions, _ = model.predict(rows["observation"].numpy(), deterministic=True)
    torch.testing.assert_close(rows["action"], torch.from_numpy(actions))
    values = torch.stack(model.critic(rows["observation"], rows["action"] / 2)).squeeze(-1)
    torch.testing.assert_close(run.learner.loss.q_values(rows), values)
    torch.testing.assert_close(run.learner.loss.target_q_values(rows), values)


def test_critics_carry_their_scale_along_or_start_afresh(first, second, capsys):
    earlier = first(recipe="td3-modern")
    unit = second(**IDLE, recipe="td3-modern").learner.loss.value_unit
    assert unit == earlier.learner.loss.value_unit != 1
    second(**IDLE, out="unscaled")
    assert capsys.readouterr().err.count("The critics start afresh") == 1


def test_a_released_run_keeps_its_formula(second):
    stored = ROOT / "tests" / "stored_runs" / "v1" / "fast-td3"
    env = read_settings(stored / "settings.toml")["env"]
    run = second(env, init_from=stored, steps=20)
    assert_same_policy(run.policy, load_policy(stored), env)


def test_it_resumes_bit_for_bit_though_the_source_has_gone(first, second):
    earlier = first(normalize=True)
    settings = {"anchor_updates": 1, "warmup_steps": 40}
    whole, half = second(out="whole", steps=120, **settings), second(steps=20, **settings)
    shutil.rmtree(earlier.path)
    assert_same_run(resume(half.path, steps=120).path, whole.path)


def test_an_offline_run_is_fine_tuned_and_exported_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    actions = np.linspace(-1.9, 2, 40)[:, None]
    log = write_log(tmp_path / "log.npz", actions=actions)
    earlier = train(None, recipe="td3-bc", dataset=log, out="first", **TINY_OFFLINE)
    flags = "--init-from first --out second --steps 10 --no-compile --eval-every 0"
    with pytest.warns(UserWarning, match=r"from \[-1.9\] to \[2.0\].* stretched"):
        train("Pendulum-v1", init_from="first", **SHAPELESS, steps=20, out="python")
    assert main(["train", "Pendulum-v1", *flags.split()]) == 0
    assert main(["export", "second", "policy.pt2"]) == 0
    observation = torch.randn(3, 3)
    stretched = (earlier.policy(observation) + 1.9) * 4 / 3.9 - 2
    torch.testing.assert_close(torch.export.load("policy.pt2").module()(observation), stretched)


def test_an_offline_run_takes_the_earlier_bounds_and_normalisation(first, tmp_path):
    earlier, log = first(normalize=True), write_log(tmp_path / "log.npz", actions=np.zeros((40, 1)))
    run = train(None, dataset=log, init_from=earlier.path, out=tmp_path / "run", **TINY_OFFLINE)
    assert run.learner.loss.max_action == 2
    assert run.policy.module.encoder.count == earlier.policy.module.encoder.count + 4 * 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": Walk}, r"observes 'observation' \[3\] float32, but .* 'observation' \[1\]"),
        (
            {"env": lambda: gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1)},
            r"acts from \[-2.0\] to \[2.0\], but this run from \[-1.0\] to \[1.0\]",
        ),
        ({"hidden_sizes": (256, 256)}, r"hidden_sizes is \(256, 256\), but .* has \(8,\)"),
        ({"normalize": True}, "normalize is True, but"),
        ({"init_from": "nowhere"}, "init_from is nowhere, which does not exist"),
        ({"init_from": ROOT / "README.md"}, "not a modularl-td3 policy"),
        ({"init_from": None, "anchor_updates": 5}, "no effect unless init_from is given"),
    ],
)
def test_what_does_not_fit_is_named(settings, message, first, second, tmp_path):
    first(steps=20)
    with pytest.raises(InputError, match=message):
        second(**settings)
    assert not (tmp_path / "second").exists()


def with_entries(*names):
    def env():
        space = gym.spaces.Dict([(name, Walk.observation_space) for name in ("seen", *names)])
        return gym.wrappers.TransformObservation(Walk(), lambda x: dict.fromkeys(space, x), space)

    return env


@pytest.mark.parametrize(
    ("then", "now", "critic"),
    [(["wind"], ["tilt"], None), (["a", "b"], ["b", "a"], None), (["a"], ["a"], own.critic)],
)
def test_critics_are_matched_by_what_they_read(then, now, critic, first, second, capsys):
    def squashed(architecture):
        return own.critic(architecture)

    first(with_entries(*then), actor_keys="seen", critic=critic)
    second(with_entries(*then), **IDLE, out="same")
    assert "afresh" not in capsys.readouterr().err
    second(with_entries(*now), **IDLE, critic=critic and squashed)
    assert "The critics start afresh" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["first", "first/policy.td3"])
def test_a_logs_columns_in_another_order_are_named(source, tmp_path):
    table = pd.DataFrame(
        {"x": [0, 1, 2], "v": [3, 4, 5], "action": [0, 1, 0], "reward": 0, "step": [0, 1, 2]}
    )
    options = TINY_OFFLINE | {"dataset": table}
    train(None, **options, dataset_columns={"observation": "x,v"}, out=tmp_path / "first")
    with pytest.raises(InputError, match="observation x, v, but this run v, x"):
        train(None, **options, dataset_columns={"observation": "v,x"}, init_from=tmp_path / source)


@pytest.mark.compiles
def test_a_logs_columns_are_passed_on_through_runs_without_a_log(tmp_path):
    rows = {"cos": [1, 0, 1], "sin": [0, 1, 0], "speed": [3, 4, 5], "action": [-2, 2, 0]}
    options = TINY_OFFLINE | {"dataset": pd.DataFrame(rows | {"reward": 0, "step": [0, 1, 2]})}
    run = train(
        None, **options, dataset_columns={"observation": "cos,sin,speed"}, out=tmp_path / "0"
    )
    for name in "12":
        run = train("Pendulum-v1", **SHAPELESS | IDLE, init_from=run.path, out=tmp_path / name)
    export(run.path, tmp_path / "policy.h")
    assert "cos,sin,speed" in (tmp_path / "policy.h").read_text()
    with pytest.raises(InputError, match="observation cos, sin, speed, but this run sin, cos"):
        train(None, **options, dataset_columns={"observation": "sin,cos,speed"}, init_from=run.path)


@pytest.mark.parametrize("recipe", ["td3", "td3-modern", "td3-cross", "td3-dense", "fast-td3"])
def test_a_recipe_goes_on_from_plain_networks_and_says_what_it_gives_up(
    recipe, first, second, capsys
):
    first()
    capsys.readouterr()
    assert second(recipe=recipe, quiet=False).learner.critic_updates
    said = capsys.readouterr().err
    assert f"in place of the defaults of {recipe}: " in said
    assert ("batch_norm False" in said) == (recipe == "td3-cross")
    assert ("layer_norm False" in said) == (recipe == "td3-modern")
