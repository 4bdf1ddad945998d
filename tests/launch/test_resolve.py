import pytest

from modularl_td3 import InputError
from modularl_td3.launch.freeze import completed
from modularl_td3.launch.resolve import applied, resolve
from modularl_td3.recipes.catalog import RECIPES
from modularl_td3.settings.declaration import settings_of
from tests.recipes.runs import ROOT


def test_the_defaults_are_the_td3_authors(capsys):
    expected = {
        **{"hidden_sizes": (256, 256), "batch_size": 256, "lr": 3e-4, "gamma": 0.99, "tau": 0.005},
        **{"exploration_noise": 0.1, "policy_noise": 0.2, "noise_clip": 0.5, "policy_delay": 2},
    }
    assert applied(resolve({"env": "Ant-v5"})).items() >= expected.items()
    assert capsys.readouterr().err == ""


def test_flags_win_over_a_file_and_that_over_the_printed_preset(capsys):
    settings = resolve({"env": "Pendulum-v1", "gamma": 0.99, "batch_size": 7}, {"batch_size": 9})
    assert (settings.gamma, settings.batch_size, settings.hidden_sizes) == (0.99, 9, (64, 64))
    printed = capsys.readouterr().err
    assert "hidden_sizes 64 64" in printed
    assert "gamma" not in printed


def test_lr_replaces_the_rates_of_both_sides_from_further_down():
    settings = resolve({"env": "CartPole-v1", "recipe": "ppo-transformer", "lr": 0.5})
    assert (settings.lr, settings.actor_lr, settings.critic_lr) == (0.5, None, None)


@pytest.mark.parametrize(
    ("recipe", "env"), [(name, env) for name, kind in RECIPES.items() for env in kind.presets]
)
def test_the_applied_settings_resolve_to_themselves(recipe, env):
    dataset = {"dataset": "log.npz"} if getattr(RECIPES[recipe], "offline", False) else {}
    settings = resolve({"env": env, "recipe": recipe} | dataset)
    values = applied(completed(settings, settings.num_envs))
    assert applied(resolve(values | {"preset": False})) == values | {"preset": False}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"batchsize": 1}, "Did you mean 'batch_size'"),
        ({"recipe": "dt3"}, "Did you mean 'td3'"),
        ({"replay": "prioritised"}, "Did you mean 'prioritized'"),
        ({"recipe": "ddpg", "policy_delay": 2}, "does not apply to ddpg"),
        ({"ou_theta": 0.1}, "no effect unless exploration is ou"),
        ({"history_heads": 2}, "no effect unless history is above 0"),
        ({"lr": 1, "actor_lr": 1, "critic_lr": 1}, "lr has no effect"),
        ({"policy_noise": 0, "noise_clip": 0.3}, "no effect unless policy_noise is above 0"),
        ({"recipe": "td7", "tau": 0.5}, "no effect unless .*target_every"),
        ({"workers": 0, "ray_address": "local"}, "no effect unless workers is above 0"),
        ({"recipe": "td3-modern", "num_critics": 1, "pessimism": 1}, "num_critics is above 1"),
        ({"gamma": 1.5}, "at most 1"),
        ({"lr": float("nan")}, "finite number"),
        ({"steps": 1.5}, "whole number"),
        ({"steps": True}, "whole number"),
        ({"compile": "no"}, "true or false"),
        ({"hidden_sizes": [64, 0]}, "above 0"),
        ({"workers": 2, "num_envs": 3}, "multiple of 2"),
    ],
)
def test_nothing_is_silently_dropped(given, message):
    with pytest.raises(InputError, match=message):
        resolve({"env": "Pendulum-v1"} | given)


def test_a_rate_that_a_recipe_sets_for_one_side_outlasts_the_preset():
    class Careful(RECIPES["td3"]):
        actor_lr = 1e-5

    recipe = resolve({"env": "Pendulum-v1", "recipe": Careful})
    assert (recipe.actor_lr, recipe.critic_lr, recipe.lr) == (1e-5, None, 1e-3)


def test_the_manual_names_every_setting():
    manual = (ROOT / "docs" / "reference" / "settings.md").read_text()
    names = {name for recipe in RECIPES.values() for name in settings_of(recipe)}
    assert {name for name in names if f"`{name}`" not in manual} == set()
