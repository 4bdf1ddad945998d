import json
import math

import pytest

from benchmarks import harness
from benchmarks.harness import Report, interleave, ratio, seconds_per_call, spread


def test_tasks_take_turns_and_the_warm_up_is_dropped():
    turns = iter(range(6))
    assert interleave({"a": turns.__next__, "b": turns.__next__}, rounds=2) == {
        "a": [2, 4],
        "b": [3, 5],
    }


def test_ratios_are_taken_within_rounds():
    assert ratio([2, 40, 9], [1, 20, 1]) == 2  # the medians' ratio is 9


def test_spread_is_the_median_and_the_range():
    assert spread([0.00025, 1.2345, 0.0031], scale=1e3) == "3.10 (0.250–1,234)"


def test_work_queued_on_a_device_counts(monkeypatch):
    now, queued = [0.0], [100.0]

    def call():
        now[0] += 1
        queued.append(2)

    def synchronize(device):
        now[0] += sum(queued)
        queued.clear()

    monkeypatch.setattr(harness.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(harness, "synchronize", synchronize)
    assert seconds_per_call(call, seconds=4, device="cuda") == 3


@pytest.mark.parametrize(
    ("measured", "limit", "met"),
    [
        (1.1, {"at_least": 1.1}, True),
        (1.099, {"at_least": 1.1}, False),
        (1.26, {"at_most": 1.25}, False),
        (-5, {"at_most": 0}, True),
        (math.nan, {"at_most": 1}, False),
    ],
)
def test_a_target_is_marked_met_or_missed(tmp_path, capsys, measured, limit, met):
    report = Report("example", tmp_path)
    report.target("speed", measured, **limit)
    report.finish()
    assert json.loads((tmp_path / "example.json").read_text())["targets"][0]["met"] is met
    assert ("missed" not in capsys.readouterr().out) is met
