"""Runs that a release stored keep opening. Their files are never regenerated."""

import json
import shutil

import pytest
import torch

from modularl_td3 import load_policy, resume, sweep
from modularl_td3.storage.metrics_file import read_metrics
from modularl_td3.storage.settings_file import read_settings
from tests.compatibility import stored_parts as parts
from tests.compatibility.store import SWEEP, first_actions, last_weights
from tests.recipes.runs import ROOT

STORED = ROOT / "tests" / "stored_runs"
RUNS = [path.parent for path in sorted(STORED.glob("*/*/settings.toml"))]
SWEEPS = [path.parent for path in sorted(STORED.glob("*/*/sweep.toml"))]
STATES = sorted(STORED.glob("*/parts/*.pt"))


def each(name, paths):
    return pytest.mark.parametrize(name, paths, ids=lambda path: str(path.relative_to(STORED)))


def recorded(folder):
    return json.loads((folder / "recorded.json").read_text())


@each("stored", RUNS)
@pytest.mark.filterwarnings("ignore:The data set .* is gone")  # the checkpoint holds its rows
def test_a_stored_run_acts_and_goes_on_as_it_did_in_its_release(stored, tmp_path):
    then, path = recorded(stored), shutil.copytree(stored, tmp_path / "run")
    env = read_settings(path / "settings.toml")["env"]
    assert first_actions(path, env) == pytest.approx(then["actions"], abs=1e-5)

    run = resume(path, steps=80)
    assert last_weights(run.policy) == pytest.approx(then["last_weights_at_80"], abs=1e-5)
    assert read_metrics(path / "metrics.csv")["step"].tolist() == [20, 40, 60, 80]


@each("stored", SWEEPS)
@pytest.mark.processes
def test_a_stored_sweep_goes_on_as_it_did_in_its_release(stored, tmp_path):
    path = shutil.copytree(stored, tmp_path / "sweep")
    first_rows = {file: file.read_text() for file in path.rglob("metrics.csv")}
    runs = {run.parent.name: run for run in sweep(**SWEEP, steps=80, out=path)}
    for name, weights in recorded(stored).items():
        assert last_weights(load_policy(runs[name])) == pytest.approx(weights, abs=1e-5)
    # The clock's columns show that the runs were continued, and not trained again.
    assert [file.read_text().startswith(rows) for file, rows in first_rows.items()] == [True] * 2


@each("file", STATES)
def test_a_stored_part_goes_on_as_it_did_in_its_release(file):
    if file.stem == "agent":
        part, go_on = parts.make_agent(), parts.agent_goes_on
        part.load(file)
    else:
        if file.stem in parts.NOISES:
            part, go_on = parts.make_collector(parts.NOISES[file.stem]), parts.collector_goes_on
        else:
            part, go_on = parts.LEARNERS[file.stem](), parts.go_on
        part.load_state_dict(torch.load(file, weights_only=True))
    then = recorded(file.parent)[file.stem]
    assert go_on(part, seed=2) == pytest.approx(then, rel=1e-5, abs=1e-6)
