import math

import numpy as np
import pytest
import torch

from modularl_td3.errors import InputError, RunError
from modularl_td3.storage.metrics_file import MetricsFile, read_metrics
from tests.storage.full_disk import full_disk

COLUMNS = ["step", "loss_actor", "eval_return"]
TEXT = "step,loss_actor,eval_return\n100,0.5,\n200,,-1.25\n"


@pytest.fixture
def metrics(tmp_path):
    metrics = MetricsFile(tmp_path / "metrics.csv", COLUMNS)
    metrics.append({"step": 100, "loss_actor": torch.tensor(0.5)})
    metrics.append({"eval_return": np.float32(-1.25), "step": np.int64(200), "loss_actor": None})
    return metrics


def test_rows_are_in_the_file_at_once(metrics):
    assert metrics.path.read_text() == TEXT
    np.testing.assert_equal(
        read_metrics(metrics.path),
        {"step": [100, 200], "loss_actor": [0.5, math.nan], "eval_return": [math.nan, -1.25]},
    )


def test_a_resume_repeats_no_row(metrics):
    metrics.path.write_text(TEXT + "300,1.0,\n40")  # torn while writing step 400
    assert read_metrics(metrics.path)["step"].tolist() == [100, 200, 300]
    resumed = MetricsFile(metrics.path, COLUMNS)
    resumed.rewind(200)
    resumed.append({"step": 300})
    assert metrics.path.read_text() == TEXT + "300,,\n"


def test_a_resume_may_bring_other_columns(metrics):
    MetricsFile(metrics.path, ["step", "entropy"]).append({"step": 300, "entropy": 2.0})
    expected = "step,loss_actor,eval_return,entropy\n100,0.5,,\n200,,-1.25,\n300,,,2.0\n"
    assert metrics.path.read_text() == expected


def test_a_full_disk_is_recovered_from(metrics):
    with pytest.raises(RunError, match="free space"), full_disk(len(TEXT) + 2):
        metrics.append({"step": 300})
    metrics.rewind(200)
    assert metrics.path.read_text() == TEXT


def test_a_column_appears_with_its_first_value(metrics):
    metrics.append({"step": 300, "bc": 2.0})
    metrics.append({"step": 400, "loss_actor": 1.0})
    expected = "step,loss_actor,eval_return,bc\n100,0.5,,\n200,,-1.25,\n300,,,2.0\n400,1.0,,\n"
    assert metrics.path.read_text() == expected


@pytest.mark.parametrize("name", ["a,b", 'say "q"', '"', "two\nlines", "a\rb", " padded ", "λ/é"])
def test_any_name_stays_one_column(metrics, name):
    metrics.append({"step": 300, name: 2.0})
    MetricsFile(metrics.path).append({"step": 400, name: 3.0})
    columns = read_metrics(metrics.path)
    assert list(columns) == [*COLUMNS, name]
    assert columns[name][2:].tolist() == [2, 3]


def test_a_row_needs_its_step(metrics):
    with pytest.raises(ValueError, match="needs a step"):
        metrics.append({"loss_actor": 1.0})


def test_a_file_saved_by_a_spreadsheet_reads(metrics):
    metrics.path.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert read_metrics(metrics.path)["step"].tolist() == [100, 200]


@pytest.mark.parametrize("line", ["300,oops,", "300,1", ",1,1"])
def test_a_damaged_line_is_named(metrics, line):
    metrics.path.write_text(f"{TEXT}{line}\n400,,\n")
    with pytest.raises(InputError, match="line 4"):
        read_metrics(metrics.path)
