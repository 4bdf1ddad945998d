"""What `fast-td3` leaves outside its graphs on an accelerator, counted without one."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

from modularl_td3 import FastTD3Recipe, train
from modularl_td3.capture import captured
from modularl_td3.devices import copy_all
from modularl_td3.storage.metrics_file import read_metrics
from tests.launch_count import Launches
from tests.recipes.runs import assert_same_run

pytestmark = pytest.mark.filterwarnings("error:.*(eagerly|uncompiled)")

ENVS, ROW = 4, 20  # iterations between rows of metrics
# The recipe's own schedule on small networks. The buffer wraps in the middle of a step.
SMALL = {
    "recipe": "fast-td3",
    "preset": False,
    "backend": "batched",
    "num_envs": ENVS,
    "frames_per_batch": ENVS,
    "hidden_sizes": (8,),
    "batch_size": 16,
    "buffer_size": 25 * ENVS + 2,
    "steps": 2 * ROW * ENVS,
    "log_every": ROW * ENVS,
    "eval_every": 0,
}


class AsOnCuda(FastTD3Recipe):
    def learner_arguments(self):
        return super().learner_arguments() | {"autocast": torch.bfloat16}


@pytest.fixture
def launches(monkeypatch):
    monkeypatch.setattr(captured, "AUDIT_GROWTH", 1000)  # a rare audit runs the eager step too
    return Launches(monkeypatch)


@pytest.mark.parametrize("env", ["Pendulum-v1", "HalfCheetah-v5", "Ant-v5"])
def test_an_iteration_launches_at_most_30_operations_and_never_reads(env, launches, tmp_path):
    if env != "Pendulum-v1":
        pytest.importorskip("mujoco_warp")
    iterations = []
    with ExitStack() as counting:

        def count_the_next(run):
            counting.close()
            if ROW < run.step // ENVS < 2 * ROW:
                iterations.append((launches.operations, launches.reads, launches.replays))
            if ROW <= run.step // ENVS < 2 * ROW - 1:
                counting.enter_context(launches.counting())

        train(env, out=tmp_path / "run", callback=count_the_next, **SMALL | {"recipe": AsOnCuda})

    assert len(iterations) == ROW - 1
    assert np.diff(read_metrics(tmp_path / "run" / "metrics.csv")["updates"]) == [2 * ROW]
    for operations, reads, replays in iterations:
        assert 0 < operations.total() <= 30, operations
        assert not reads
        assert replays <= 10


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Pendulum-v1", {}),
        ("Pendulum-v1", {"frames_per_batch": 3 * ENVS, "n_steps": 2}),
        ("Hopper-v5", {}),  # falls within the run
        ("InvertedPendulum-v5", {"frames_per_batch": 2 * ENVS}),
    ],
)
def test_the_accelerators_way_gives_the_cpus_run(env, settings, monkeypatch, tmp_path):
    if env != "Pendulum-v1":
        pytest.importorskip("mujoco_warp")
    # Both ways batch three critics. The CPU's runs two in turn, which rounds otherwise.
    settings = settings | {"num_critics": 3}
    train(env, out=tmp_path / "cpu", compile=False, **SMALL | settings)
    Launches(monkeypatch)
    train(env, out=tmp_path / "captured", **SMALL | settings)
    assert_same_run(tmp_path / "cpu", tmp_path / "captured")
    if env != "Pendulum-v1":
        assert read_metrics(tmp_path / "cpu" / "metrics.csv")["episodes"][-1] > 0


def test_the_count_has_kernels_copies_and_reads_but_no_views(launches):
    square, other, flags = torch.ones(2, 2), torch.ones(2, 2), torch.ones(2, dtype=torch.bool)
    with launches.counting():
        assert square.T[0].unsqueeze(0).detach().shape == torch.empty(1, 2).shape
        copy_all([square, flags, square], [other, flags, other])  # one for each dtype
        copy_all([square, square], [other, other.T])  # one for each pair
        (square + 1).sum().item()
        square.tolist()
        square[flags]
    assert (launches.operations.total(), launches.reads.total()) == (6, 3)
