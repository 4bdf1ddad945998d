"""On MLflow's local store and in wandb's offline mode. Nothing leaves the machine."""

import os

import pytest

from modularl_td3 import resume, train
from modularl_td3.storage.folder import RunFolder
from modularl_td3.training.loggers import log_row, logging_to
from tests.recipes.runs import TINY_REPLAY

pytestmark = pytest.mark.processes


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    variables = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{kind}_DIR": tmp_path / kind for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


def test_mlflow_runs_are_ended_and_continued(tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store := f"sqlite:///{tmp_path}/store.db")
    for name in "first", "second":
        train("Pendulum-v1", **TINY_REPLAY, steps=40, logger="mlflow", out=tmp_path / name)
    resume(tmp_path / "first", steps=60)
    with pytest.raises(KeyError), logging_to("mlflow", RunFolder(tmp_path / "second")) as logger:
        log_row(logger, {"step": 50, "info/a$b": 1.0, "info/../c": 2.0})
        raise KeyError

    client = mlflow.MlflowClient(store)
    [first], [second] = (
        client.search_runs([client.get_experiment_by_name(name).experiment_id])
        for name in ("first", "second")
    )
    assert (first.info.status, second.info.status) == ("FINISHED", "FAILED")
    assert [m.step for m in client.get_metric_history(first.info.run_id, "updates")] == [20, 40, 60]
    assert first.data.params["batch_size"] == "8"
    assert (second.data.metrics["info/a_b"], second.data.metrics["info____c"]) == (1, 2)
    assert mlflow.active_run() is None

    (tmp_path / "first/mlflow-run.txt").write_text("0" * 32)
    with pytest.warns(UserWarning, match="starts a new run"):
        resume(tmp_path / "first", steps=80)
    assert len(client.search_runs([first.info.experiment_id])) == 2


def test_wandb_runs_are_ended_and_continued(tmp_path):
    wandb = pytest.importorskip("wandb")
    try:
        for name in "first", "second":
            train("Pendulum-v1", **TINY_REPLAY, steps=40, logger="wandb", out=tmp_path / name)
            assert wandb.run is None
        resume(tmp_path / "first", steps=60)
    finally:
        wandb.teardown()
    first, second = (
        list(tmp_path.glob(f"{n}/wandb/offline-*/*.wandb")) for n in ("first", "second")
    )
    kept = (tmp_path / "first/wandb-run.txt").read_text().strip()
    assert {file.stem for file in first} == {f"run-{kept}"} != {file.stem for file in second}
    assert all(b"episodes" in file.read_bytes() for file in first + second)
