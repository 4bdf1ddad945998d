"""Collecting, storing, sampling and updating, as the recipes wire them, never need the host."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from modularl_td3 import make_env
from modularl_td3.launch.assembly import assembled
from modularl_td3.launch.resolve import resolve
from modularl_td3.training.monitor import Monitor
from tests.device_check import StaysOnDevice
from tests.envs.toys import no_host_syncs
from tests.recipes.runs import CASES, TINY_REPLAY, WINDOW

WIRINGS = [
    TINY_REPLAY | {"env": "Pendulum-v1", "num_envs": 2, "n_steps": 3, "replay": "prioritized"},
    CASES["fast-td3"] | {"recipe": "fast-td3"},
    CASES["fast-td3"] | {"recipe": "fast-td3", "env": "Pendulum-v1"} | WINDOW,
    TINY_REPLAY | {"env": "PendulumNoVel-v1", "recurrent": "gru", "sequence_length": 4},
    CASES["ddpg"] | {"recipe": "ddpg", "backend": "batched"},
    CASES["dqn"] | {"recipe": "dqn", "backend": "batched"},
    CASES["ppo-transformer"] | {"recipe": "ppo-transformer"},
]


def advance(assembly, batches):
    experience, algorithm = assembly.experience, assembly.algorithm
    monitor = Monitor(experience.collector.num_envs, ["observation"], assembly.task.device)
    for step in range(20, 20 * batches + 1, 20):
        monitor.watch_batch(experience.collect(20), step)
        for metrics in algorithm.learn(experience.take(), step - 20, step):
            monitor.watch_metrics(metrics, step)


@pytest.mark.parametrize("settings", WIRINGS)
def test_on_the_meta_device(settings):
    with assembled(resolve(settings)) as on_cpu:  # the bounds cannot be read from `meta`
        task = replace(on_cpu.task, device=torch.device("meta"))

    def describe(recipe, pretrained, saved, cleanup):
        options = {"num_envs": recipe.num_envs, "backend": recipe.backend, "device": "meta"}
        return replace(task, env=make_env(recipe.env, **options)), None

    with (
        mock.patch("modularl_td3.launch.assembly.describe", describe),
        # TorchRL's Bounded and its PPO loss each read a tensor as they are built.
        mock.patch("torch.allclose", return_value=False),
        mock.patch.object(torch.Tensor, "__bool__", lambda flag: flag.is_meta or bool(flag.item())),
        assembled(resolve(settings | {"device": "meta"})) as assembly,
    ):
        pass
    with StaysOnDevice():
        advance(assembly, batches=2)
    assert assembly.algorithm.learner.critic_updates >= 3


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:.*(eagerly|uncompiled)")
@pytest.mark.parametrize("settings", [*WIRINGS, WIRINGS[1] | {"bf16": True}])
def test_on_cuda(settings):
    with assembled(resolve(settings | {"device": "cuda", "compile": True})) as assembly:
        advance(assembly, batches=4)  # compiles
        with no_host_syncs():
            advance(assembly, batches=4)
    assert all(torch.isfinite(weight).all() for weight in assembly.algorithm.network.parameters())
