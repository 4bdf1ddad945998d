"""The check itself, on the CPU: it must report whatever befalls its parts."""

from argparse import Namespace

import pytest

from benchmarks.gpu_check import Check, count_faults, files_with_cuda_tests
from tests.recipes.runs import python

TESTS = """
import os, pytest
pytestmark = pytest.mark.cuda
def test_fails(): raise ValueError("wrong | sum\\nmore")
def test_passes(): pass
def test_skips(): pytest.skip("needs two")
def test_crashes(): os._exit(9)
"""


def check(out, seconds):
    return Check(Namespace(out=out, seconds=seconds, device="cpu", tiny=True))


@pytest.mark.processes
def test_each_test_is_reported_though_one_fails_and_one_crashes(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_some.py").write_text(TESTS)
    rows = check(tmp_path, 300).test(tmp_path / "test_some.py", until=1)
    assert [outcome for _, outcome, _ in rows] == ["failed", "passed", "skipped", "unfinished"]
    assert [rows[0][2], rows[2][2]] == ["ValueError: wrong | sum", "needs two"]
    assert rows[3][2].startswith("exit code 9")
    assert count_faults(rows) == 2


@pytest.mark.processes
def test_a_part_that_overruns_is_stopped_and_the_next_is_named(tmp_path):
    hurried = check(tmp_path, 0.5)
    (stopped,), (left_out,) = (hurried.measure(probe, until=1) for probe in ("td3", "fast_td3"))
    assert stopped[1] == "failed" and stopped[2].startswith("stopped after")
    assert left_out == ("fast_td3", "failed", "no time was left for it")


def test_the_files_with_cuda_tests_are_found():
    assert {"test_graphs.py", "test_mujoco.py"} <= {file.name for file in files_with_cuda_tests()}


@pytest.mark.slow
def test_the_whole_at_tiny_sizes(tmp_path):
    options = ["--device", "cpu", "--tiny", "--out", tmp_path, "--tests"]
    done = python("-m", "benchmarks.gpu_check", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "gpu_check.md").read_text("utf-8")
    assert report.count("steps per second") == report.count("peak memory") == 2
    assert report.count("| passed |") == 5
    assert "on Warp: return" in report
