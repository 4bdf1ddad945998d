"""What users do with a GPU, from start to end. Each case compiles for a while, so all are slow."""

import copy

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

import modularl_td3 as td3
from benchmarks.gpu_probes import (
    MOST_MEAN_DIFFERENCE,
    compiled_against_eager,
    first_and_last_weights,
)
from modularl_td3.policies.export import export
from tests.compatibility.stored_envs import Stripe
from tests.launch.logs import TINY_OFFLINE, write_log
from tests.objectives.parts import make_loss
from tests.recipes import test_cameras, test_goals
from tests.recipes.runs import CASES, TINY_REPLAY
from tests.reference_td3 import make_batch, make_networks

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Pruning reaches"),
]

DEVICE = "cuda"
RUNS = {
    **{name: settings | {"recipe": name} for name, settings in CASES.items()},
    "lstm": TINY_REPLAY | {"env": "PendulumNoVel-v1", "recurrent": "lstm", "sequence_length": 4},
    "camera": test_cameras.SETTINGS | {"env": Stripe, "num_envs": 2},
    "goals": test_goals.SETTINGS | {"env": test_goals.Reach, "num_envs": 2},
}


@pytest.mark.parametrize("name", RUNS)
def test_a_compiled_run_ends_where_the_eager_one_does(name):
    settings = RUNS[name] | {"steps": 160} | ({"bf16": False} if "fast" in name else {})
    assert compiled_against_eager(settings, DEVICE) < MOST_MEAN_DIFFERENCE


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_and_its_policy_loads_on_the_cpu(name, tmp_path):
    settings = RUNS[name] | {"device": DEVICE, "compile": True, "steps": 80, "eval_every": 80}
    td3.train(out=tmp_path, **settings | {"eval_episodes": 2})
    run = td3.resume(tmp_path, steps=160)
    assert run.step == 160
    saved, last = (
        parameters_to_vector(policy.parameters())
        for policy in (td3.load_policy(tmp_path), run.policy)
    )
    assert saved.device.type == "cpu" and saved.isfinite().all()
    assert_close(saved, last, check_device=False)


def test_an_offline_run_and_its_export(tmp_path):
    settings = TINY_OFFLINE | {"env": None, "recipe": "td3-bc", "steps": 24}
    settings["dataset"] = write_log(tmp_path / "log.npz")
    assert compiled_against_eager(settings, DEVICE) < MOST_MEAN_DIFFERENCE
    run = td3.train(out=tmp_path / "run", device=DEVICE, **settings | {"compile": True})
    export(run.path, file := tmp_path / "policy.pt2")
    observations = torch.randn(5, 3)
    exported = torch.export.load(file).module()(observations)
    assert_close(exported.detach().numpy(), run.policy.predict(observations.numpy()))


def test_workers_on_the_cpu_feed_a_learner_on_the_gpu():
    settings = TINY_REPLAY | {"env": "Pendulum-v1", "workers": 2, "compile": True, "steps": 200}
    first, last = first_and_last_weights(settings, DEVICE)
    assert last.device.type == DEVICE and last.isfinite().all() and not torch.equal(first, last)


def test_the_compiled_loss_gives_the_eager_gradients():
    (actor, critics), batch, gradients = make_networks(), make_batch().to(DEVICE), []
    for compile in False, True:
        loss = make_loss(*copy.deepcopy((critics, actor)), compile=compile).to(DEVICE)
        torch.manual_seed(1)
        for _ in range(3):
            losses = loss(batch.clone())
            (losses["loss_actor"] + losses["loss_qvalue"]).backward()
        gradients.append([weight.grad for weight in loss.parameters()])
    assert_close(*gradients)
