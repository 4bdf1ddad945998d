import sys

import pytest

from modularl_td3.errors import InputError
from modularl_td3.storage.folder import RunFolder
from modularl_td3.training.loggers import check_logger, log_row, logging_to

ROW = {"step": 100, "loss_actor": 0.5, "eval_return": None}


def test_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with logging_to("tensorboard", RunFolder(tmp_path)) as logger:
        log_row(logger, ROW)
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert logged.Tags()["scalars"] == ["loss_actor"]
    assert [(event.step, event.value) for event in logged.Scalars("loss_actor")] == [(100, 0.5)]


def test_csv(tmp_path):
    with logging_to("csv", RunFolder(tmp_path)) as logger:
        log_row(logger, ROW | {"info/../../x": 1.0, "info/speed": 2.0})
    written = {file.relative_to(tmp_path / "csv/scalars") for file in tmp_path.rglob("*.csv")}
    assert set(map(str, written)) == {"loss_actor.csv", "info_______x.csv", "info/speed.csv"}
    assert (tmp_path / "csv" / "scalars" / "loss_actor.csv").read_text() == "100,0.5\n"


def test_a_users_logger_passes_through(tmp_path):
    class Recorder(list):
        def log_scalar(self, name, value, step):
            self.append((name, value, step))

    recorder = Recorder()
    with logging_to(recorder, tmp_path) as logger:
        log_row(logger, ROW)
    assert recorder == [("loss_actor", 0.5, 100)]


def test_a_misspelt_name():
    with pytest.raises(InputError, match="Did you mean 'tensorboard'"):
        check_logger("tensorbord")


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "mlflow"])
def test_a_missing_package(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=f"pip install .*{name}"):
        check_logger(name)
