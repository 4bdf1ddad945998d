"""Entries of an environment's info in replay."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torchrl.envs import GymWrapper, default_info_dict_reader

import modularl_td3 as td3
from tests.recipes.runs import TINY_REPLAY, Walk


class Costly(Walk):
    def step(self, action):
        observation, *outcome, _ = super().step(action)
        return (
            observation,
            *outcome,
            {"cost": np.float32(10 * self.count), "arm": {"stuck": self.count == 2}},
        )


def short():
    return Costly(length=3)


def vector(mode):
    def build():
        env = gym.vector.SyncVectorEnv([short] * 2, autoreset_mode=mode)
        return gym.vector.VectorWrapper(env)

    return build


def wrapped():
    return GymWrapper(short()).set_info_dict_reader(default_info_dict_reader(["cost"]))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (short, {"num_envs": 2}),
        (vector(gym.vector.AutoresetMode.NEXT_STEP), {}),
        (vector(gym.vector.AutoresetMode.SAME_STEP), {}),
        (wrapped, {}),
        pytest.param(short, {"workers": 2}, marks=pytest.mark.processes),
    ],
)
def test_each_row_has_the_info_of_its_own_step(env, settings, tmp_path):
    run = td3.train(env, **TINY_REPLAY, **settings, info_keys="cost", steps=40, out=tmp_path)
    rows = run.replay_buffer[:]
    assert torch.equal(rows["next", "info", "cost"], 10 * rows["next", "observation"])


@pytest.mark.filterwarnings("ignore:The environment's state cannot be restored")
def test_an_n_step_row_has_its_discounted_sum(tmp_path):
    settings = TINY_REPLAY | {"n_steps": 2, "gamma": 0.5, "info_keys": ["cost", "arm/stuck"]}
    td3.train(short, **settings, steps=20, out=tmp_path)
    info = td3.resume(tmp_path, steps=40).replay_buffer[:3]["next", "info"]
    assert info["cost"].flatten().tolist() == [20, 35, 30]
    assert info["arm/stuck"].flatten().tolist() == [0.5, 1, 0]


@pytest.mark.parametrize("env", [short, wrapped, "Pendulum-v1"])
def test_an_entry_that_is_not_there_is_named(env, tmp_path):
    with pytest.raises(td3.InputError, match="info_keys has 'costs', but a step"):
        td3.train(env, **TINY_REPLAY, info_keys="costs", steps=40, out=tmp_path)
