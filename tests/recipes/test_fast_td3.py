"""What `fast-td3` chooses on a GPU. No test here needs one."""

from unittest import mock

import pytest
import torch
from gymnasium.wrappers import TransformReward

from modularl_td3 import train
from modularl_td3.launch import freeze
from modularl_td3.launch.resolve import resolve
from modularl_td3.launch.stored import saved_settings
from tests.recipes.runs import TINY_REPLAY, Walk

AMPERE, TURING = (8, 0), (7, 5)


def completed(env="HalfCheetah-v5", capability=AMPERE, **given):
    recipe = resolve({"env": env, "recipe": "fast-td3"} | given)
    with mock.patch("torch.cuda.get_device_capability", return_value=capability):
        return freeze.completed(recipe, recipe.num_envs)


@pytest.mark.parametrize(
    ("given", "autocast"),
    [
        ({"device": "cuda"}, torch.bfloat16),
        ({"device": "cuda:1", "preset": False}, torch.bfloat16),
        ({"device": "cuda", "bf16": False}, None),
        ({"device": "cuda", "capability": TURING}, None),
        ({"device": "cuda", "recipe": "td3"}, None),
        ({}, None),
    ],
)
def test_updates_are_in_bf16_on_a_gpu_that_has_it(given, autocast):
    recipe = completed(**given)
    assert recipe.learner_arguments()["autocast"] == autocast
    assert saved_settings(recipe)["bf16"] is bool(autocast)


@pytest.mark.parametrize("num_envs", [1024, 4096])
@pytest.mark.parametrize("steps", [10_000_000, 50_000_000, 10**9])
def test_a_gpu_waits_for_10_to_20_evaluations_however_long_the_run(steps, num_envs):
    recipe = completed(device="cuda", steps=steps, num_envs=num_envs)
    assert 10 <= steps / recipe.eval_every <= 20
    assert recipe.eval_every % recipe.log_every == 0


@pytest.mark.parametrize(
    ("given", "every"),
    [
        ({}, 10_000),
        ({"env": "Pendulum-v1"}, 10_000),
        ({"steps": 5_000_000}, 50_000),
        ({"recipe": "td3", "steps": 5_000_000}, 5000),
        ({"device": "cuda", "eval_every": 7}, 7),
        ({"device": "cuda", "eval_every": 0}, 0),
    ],
)
def test_the_interval_on_a_cpu_and_one_that_is_given(given, every):
    assert completed(**given).eval_every == every


@pytest.mark.parametrize(("given", "ends"), [({}, (-12.5, 12.5)), ({"v_min": -1}, (-1, 12.5))])
def test_the_support_follows_small_returns_unless_it_is_given(given, ends, tmp_path):
    def env():
        return TransformReward(Walk(), lambda _: 0.05)

    run = train(env, recipe="fast-td3", **TINY_REPLAY, **given, num_envs=2, steps=40, out=tmp_path)
    assert run.learner.loss.support[[0, -1]].tolist() == pytest.approx(ends, rel=1e-4)
