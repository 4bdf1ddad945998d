"""Runs that a release stored keep opening. Their files are never regenerated."""

import json
import shutil

import pytest
import torch

from modularl_td3 import load_policy, make_env, resume
from modularl_td3.storage.metrics_file import read_metrics
from modularl_td3.storage.settings_file import read_settings
from tests.compatibility.stored_parts import LEARNERS, agent_goes_on, go_on, make_agent
from tests.recipes.runs import ROOT

RUNS = sorted(path.parent for path in ROOT.glob("tests/stored_runs/*/*/settings.toml"))
PARTS = sorted(ROOT.glob("tests/stored_runs/*/parts"))


@pytest.mark.parametrize("stored", RUNS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_run_acts_and_goes_on_as_it_did_in_its_release(stored, tmp_path):
    then = json.loads((stored / "recorded.json").read_text())
    path = shutil.copytree(stored, tmp_path / "run")
    env = make_env(read_settings(path / "settings.toml")["env"], seed=0)
    actions = env.rollout(4, load_policy(path))["action"].flatten()
    assert actions.tolist() == pytest.approx(then["actions"], abs=1e-5)

    run = resume(path, steps=80)
    weights = torch.cat([weight.flatten() for weight in run.policy.parameters()])
    assert weights[-9:].tolist() == pytest.approx(then["last_weights_at_80"], abs=1e-5)
    assert read_metrics(path / "metrics.csv")["step"].tolist() == [20, 40, 60, 80]


@pytest.mark.parametrize("folder", PARTS, ids=lambda path: path.parent.name)
@pytest.mark.parametrize("name", LEARNERS)
def test_a_stored_learner_goes_on_as_it_did_in_its_release(name, folder):
    learner = LEARNERS[name]()
    learner.load_state_dict(torch.load(folder / f"{name}.pt", weights_only=True))
    then = json.loads((folder / "recorded.json").read_text())
    assert go_on(learner, seed=2) == pytest.approx(then[name], rel=1e-5)


@pytest.mark.parametrize("folder", PARTS, ids=lambda path: path.parent.name)
def test_a_stored_agent_goes_on_as_it_did_in_its_release(folder):
    agent = make_agent()
    agent.load(folder / "agent.pt")
    then = json.loads((folder / "recorded.json").read_text())
    assert agent_goes_on(agent, seed=2) == pytest.approx(then["agent"], rel=1e-5)
