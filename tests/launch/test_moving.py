"""A run goes on with fewer GPUs than it was saved with, or on another device."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torchrl.checkpoint import GlobalRNGState

from modularl_td3 import resume, train
from modularl_td3.cli import main
from modularl_td3.generators import restore_generators
from modularl_td3.launch.moving import with_its_simulator
from modularl_td3.launch.resolve import resolve
from modularl_td3.storage.checkpoints import Checkpoints
from modularl_td3.storage.settings_file import read_settings, write_settings
from tests.recipes.runs import CASES, TINY_REPLAY, assert_same_run

EIGHT_GPUS = {"torch_cuda": [torch.full((16,), index, dtype=torch.uint8) for index in range(8)]}
PENDULUM = TINY_REPLAY | {"env": "Pendulum-v1", "n_steps": 3}
ON_MUJOCO = TINY_REPLAY | {"env": "InvertedPendulum-v5"}


def as_if_from_a_gpu(path, **settings):
    """A checkpoint's tensors load on the CPU, so only its settings and generators tell."""
    settings |= {"device": "cuda:5"}
    checkpoints = Checkpoints(path / "checkpoints")
    state = checkpoints.load()
    state["settings"] |= settings
    state["generators"] |= EIGHT_GPUS
    checkpoints.save(state, state["step"])
    write_settings(path / "settings.toml", read_settings(path / "settings.toml") | settings)


@pytest.mark.parametrize("way", ["argument", "flag", "settings file"])
def test_from_a_gpu_to_the_cpu(way, tmp_path):
    train(**PENDULUM, steps=100, out=tmp_path / "whole")
    path = train(**PENDULUM, steps=60, out=tmp_path / "half").path
    as_if_from_a_gpu(path, bf16=True)
    if way == "argument":
        resume(path, steps=80, device="cpu")
    elif way == "flag":
        main(["resume", str(path), "--steps", "80", "--device", "cpu"])
    else:
        edits = {"device": "cpu", "bf16": False}
        write_settings(path / "settings.toml", read_settings(path / "settings.toml") | edits)
    resume(path, steps=100)  # the folder remembers
    assert_same_run(path, tmp_path / "whole")


@pytest.mark.warp
def test_a_warp_run_stays_on_warp(tmp_path):
    train(**ON_MUJOCO, backend="batched", steps=60, out=tmp_path / "whole")
    path = train(**ON_MUJOCO, backend="batched", steps=40, out=tmp_path / "half").path
    as_if_from_a_gpu(path, backend="auto")
    resume(path, steps=60, device="cpu")
    assert_same_run(path, tmp_path / "whole")


def test_a_gymnasium_run_stays_on_gymnasium(tmp_path):
    state = Checkpoints(train(**ON_MUJOCO, steps=40, out=tmp_path).path / "checkpoints").load()
    on_a_gpu = replace(resolve(ON_MUJOCO), device="cuda")
    assert with_its_simulator(on_a_gpu, state).backend == "gymnasium"


@pytest.mark.parametrize(
    ("then", "now", "stream"),
    [("cuda:5", "cuda:0", 5), ("cuda", "cuda:0", 0), ("cuda", "cuda:9", 0)],
)
def test_a_gpu_takes_over_the_stream_of_one_of_eight(then, now, stream):
    saved = GlobalRNGState().state_dict() | EIGHT_GPUS
    with mock.patch.object(torch.cuda, "set_rng_state") as set_state:
        restore_generators(saved, then=torch.device(then), now=torch.device(now))
    set_state.assert_called_once_with(EIGHT_GPUS["torch_cuda"][stream], torch.device(now))


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", ["td3", "td3-memories"])
def test_to_a_gpu_and_back(recipe, tmp_path):
    train(**CASES[recipe], recipe=recipe, steps=40, out=tmp_path)
    for steps, device in (80, "cuda"), (120, "cuda:0"), (160, "cpu"):
        run = resume(tmp_path, steps=steps, device=device)
        assert run.step == steps
        assert next(run.policy.parameters()).device.type == torch.device(device).type
