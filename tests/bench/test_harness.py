import json

from modularl_td3.bench import harness
from modularl_td3.bench.harness import Report, interleave, ratio, seconds_per_call, spread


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


def test_a_result_is_printed_and_stored(tmp_path, capsys):
    report = Report("example", tmp_path)
    report.result("speed", 1.2345)
    report.finish()
    assert json.loads((tmp_path / "example.json").read_text())["summary"][0]["measured"] == 1.2345
    assert "| speed | 1.23× |\n" in capsys.readouterr().out
