"""What `fast-td3` chooses on a GPU. No test here needs one."""

from unittest import mock

import pytest
import torch

from modularl_td3.envs.mujoco import TASKS
from modularl_td3.launch import freeze
from modularl_td3.launch.resolve import resolve
from modularl_td3.launch.stored import saved_settings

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


# The mean reward of a step: with every control at its limit while the robot stays where it is,
# by Gymnasium's formulas, and for a strong policy, half as much again as TD3's after 1,000,000
# steps. Humanoid's is its 5 for standing, and 1.25 × 5 m/s.
REWARDS = {
    "HalfCheetah-v5": (-0.1 * 6, 1.5 * 10.574),
    "Hopper-v5": (-1e-3 * 3, 1.5 * 3.226),
    "Walker2d-v5": (-1e-3 * 6, 1.5 * 3.946),
    "Ant-v5": (1 - 0.5 * 8, 1.5 * 3.942),
    "Humanoid-v5": (-0.1 * 17 * 0.4**2, 5 + 1.25 * 5),
    "InvertedPendulum-v5": (0, 1),
}


@pytest.mark.parametrize("env", TASKS)
def test_each_warp_tasks_support_holds_its_returns_with_little_to_spare(env):
    recipe = completed(env, device="cuda")
    lowest, highest = (round(reward / (1 - recipe.gamma), 6) for reward in REWARDS[env])
    assert recipe.v_min <= lowest
    assert highest <= recipe.v_max
    assert recipe.v_max - recipe.v_min <= 2 * (highest - lowest)
    assert completed(env, device="cuda", v_max=77).v_max == 77
