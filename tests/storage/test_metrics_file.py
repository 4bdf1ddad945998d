import math
import subprocess
import sys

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


@pytest.mark.parametrize(
    ("name", "read"),
    [
        *((name, name) for name in ["a,b", 'say "q"', '"', "λ/é", "=1+1", "'-x", "'a", "Step"]),
        *[("two\nlines", r"two\nlines"), ("a\rb", r"a\rb"), (" padded ", "padded")],
    ],
)
def test_any_name_stays_one_column(metrics, name, read):
    metrics.append({"step": 300, name: 2.0})
    MetricsFile(metrics.path).append({"step": 400, name: 3.0})
    columns = read_metrics(metrics.path)
    assert list(columns) == [*COLUMNS, read]
    assert columns[read][2:].tolist() == [2, 3]


def test_no_heading_is_a_formula(metrics):
    metrics.append({"step": 300, "=1+1": 1, "-x": 2, "@a": 3, "+b": 4})
    assert metrics.path.read_text().splitlines()[0].endswith(",'=1+1,'-x,'@a,'+b")


def test_a_row_needs_its_step(metrics):
    with pytest.raises(ValueError, match="needs a step"):
        metrics.append({"loss_actor": 1.0})


RESAVED = {
    "BOM and CRLF": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "no final newline": TEXT.rstrip(),
    "sorted otherwise": "step,loss_actor,eval_return\n200,,-1.25\n100,0.5,",
    "empty rows": "\nstep,loss_actor,eval_return\n\n100,0.5,\n,,\n200,,-1.25\n,,\n ",
    "semicolons": TEXT.replace(",", ";"),
    "decimal commas": TEXT.replace(",", ";").replace(".", ",").rstrip(),
    "tabs": TEXT.replace(",", "\t"),
    "title": "My best run\n\n" + TEXT,
    "capitals": TEXT.replace("step", "Step").replace("eval_return", "EVAL_RETURN"),
    "words": TEXT.replace("step,loss_actor,eval_return", "Step,Loss Actor,Eval Return"),
    "trailing separators": TEXT.replace("\n", ",,\n"),
    "step moved": "loss_actor,eval_return,step\n0.5,,100\n,-1.25,200\n",
}


@pytest.mark.parametrize("text", RESAVED.values(), ids=RESAVED)
def test_a_resaved_file_reads_and_resumes_as_the_clean_one(metrics, text):
    clean = read_metrics(metrics.path)
    metrics.path.write_bytes(text.encode())
    np.testing.assert_equal(read_metrics(metrics.path), clean)
    resumed = MetricsFile(metrics.path, COLUMNS)
    resumed.rewind(200)
    resumed.append({"step": 300})
    assert metrics.path.read_text() == TEXT + "300,,\n"


def test_notes_are_no_metric_and_outlive_a_resume(metrics):
    metrics.path.write_text("step;notes;eval_return\n200;good, I think;1,5\n100;3;\n150")
    assert list(read_metrics(metrics.path)) == ["step", "eval_return"]
    MetricsFile(metrics.path).append({"step": 300})
    expected = 'step,notes,eval_return\n100,3,\n150,,\n200,"good, I think",1.5\n300,,\n'
    assert metrics.path.read_text() == expected


def test_a_file_may_be_resaved_during_the_run(metrics):
    metrics.path.write_text(RESAVED["decimal commas"])
    metrics.append({"step": 300})
    assert metrics.path.read_text() == TEXT + "300,,\n"


def test_a_resume_changes_no_digit(metrics):
    values = np.random.default_rng(0).normal(size=50) * 10.0 ** np.arange(-25, 25)
    for step, value in enumerate([*values, math.inf, math.nan], start=201):
        metrics.append({"step": step, "loss_actor": value})
    text = metrics.path.read_text()
    MetricsFile(metrics.path)
    assert metrics.path.read_text() == text
    assert read_metrics(metrics.path)["loss_actor"][2:-2].tolist() == values.tolist()


def test_a_full_disk_leaves_no_half_number(metrics):
    with pytest.raises(RunError), full_disk(len(TEXT) + len("300,,-12")):
        metrics.append({"step": 300, "eval_return": -1234.5})
    assert metrics.path.read_text() == TEXT


@pytest.mark.parametrize("line", ["300,oops,", "300,,oops", ",1,1", "mean,1,1", "300,1,1,1"])
def test_a_damaged_line_is_named(metrics, line):
    metrics.path.write_text(f"{TEXT}{line}\n400,2,\n")
    with pytest.raises(InputError, match=r"(row|line) 4"):
        read_metrics(metrics.path)


def test_a_new_file_needs_no_pandas(tmp_path):
    program = (
        "import sys; from modularl_td3.storage.metrics_file import MetricsFile\n"
        "file = MetricsFile(sys.argv[1]); file.rewind(-1); file.append({'step': 1, 'new': 2})\n"
        "assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "metrics.csv"], check=True)
