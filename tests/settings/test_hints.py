import pytest

from modularl_td3 import InputError, train
from modularl_td3.recipes.catalog import RECIPES
from modularl_td3.settings.declaration import settings_of
from modularl_td3.suggestions import DIFFERENCES, OTHER_LIBRARIES, suggest

SETTINGS = sorted({name for kind in RECIPES.values() for name in settings_of(kind)})
FLAGS = [f"--{name.replace('_', '-')}" for name in SETTINGS]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("gradient_steps", "updates_per_step"),
        ("train_freq", "update_every"),
        ("action_noise", "exploration_noise"),
        ("verbose", "quiet"),
        ("target_policy_noise", "policy_noise"),
    ],
)
def test_stable_baselines3s_names_map_to_ours(theirs, ours, tmp_path):
    with pytest.raises(InputError, match=f"Did you mean '{ours}'"):
        train("Pendulum-v1", out=tmp_path, **{theirs: 1})
    assert f"'--{ours}'".replace("_", "-") in suggest(f"--{theirs}".replace("_", "-"), FLAGS)


def test_every_mapped_name_is_a_setting_and_none_of_theirs():
    assert set(OTHER_LIBRARIES.values()) <= set(SETTINGS)
    assert set(DIFFERENCES) <= set(OTHER_LIBRARIES) - set(SETTINGS)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *(("gama", "gamma"), ("sede", "seed"), ("BatchSize", "batch_size"), ("LR", "lr")),
        *(("lr_actor", "actor_lr"), ("warmup", "warmup_steps"), ("normalise", "normalize")),
    ],
)
def test_a_slip_is_corrected(typed, meant):
    assert suggest(typed, SETTINGS) == f"Did you mean {meant!r}?"


@pytest.mark.parametrize(
    "name",
    ["use_sde", "target_kl", "optimize_memory_usage", "stats_window_size", "render", "x", ""],
)
def test_a_far_name_gets_no_guess(name):
    assert suggest(name, SETTINGS) == suggest(f"--{name}", FLAGS) == ""
