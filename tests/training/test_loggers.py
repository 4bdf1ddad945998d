import sys

import pytest

from modularl_td3.errors import InputError
from modularl_td3.storage.folder import RunFolder
from modularl_td3.training.loggers import check_logger, log_row, make_logger

ROW = {"step": 100, "loss_actor": 0.5, "eval_return": None}


def test_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logger = make_logger("tensorboard", RunFolder(tmp_path))
    log_row(logger, ROW)
    logger.close()
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert logged.Tags()["scalars"] == ["loss_actor"]
    assert [(event.step, event.value) for event in logged.Scalars("loss_actor")] == [(100, 0.5)]


def test_csv(tmp_path):
    log_row(make_logger("csv", RunFolder(tmp_path)), ROW)
    assert (tmp_path / "csv" / "scalars" / "loss_actor.csv").read_text() == "100,0.5\n"


def test_a_users_logger_passes_through(tmp_path):
    class Recorder(list):
        def log_scalar(self, name, value, step):
            self.append((name, value, step))

    recorder = Recorder()
    log_row(make_logger(recorder, tmp_path), ROW)
    assert recorder == [("loss_actor", 0.5, 100)]


def test_a_misspelt_name():
    with pytest.raises(InputError, match="Did you mean 'tensorboard'"):
        check_logger("tensorbord")


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "mlflow"])
def test_a_missing_package(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=f"pip install .*{name}"):
        check_logger(name)
