import io

import pytest
from rich.console import Console

from modularl_td3.launch.sweep import display as module
from modularl_td3.launch.sweep.display import SweepDisplay
from modularl_td3.launch.sweep.job import Ended, Status
from modularl_td3.launch.sweep.schedule import Schedule
from modularl_td3.training import progress


class Scripted:
    """Ends the oldest job at each look, as its script says."""

    attempts = 3

    def __init__(self, **scripts):
        self.scripts, self.running, self.started, self.most = scripts, [], [], 0

    def start(self, name):
        self.running.append(name)
        self.started.append(name)
        self.most = max(self.most, len(self.running))

    def events(self, seconds):
        name = self.running.pop(0)
        yield name, Ended(self.scripts[name].pop(0), "Why.")


def test_lost_runs_are_tried_again_but_not_for_ever_and_failed_ones_not_at_all():
    executor = Scripted(a=["lost", "stopped", "finished"], b=["failed"], c=["lost"] * 3)
    schedule = Schedule(executor, SweepDisplay(dict.fromkeys("abc", 10), set()), jobs=2)
    with pytest.warns(UserWarning, match="is resumed"):
        schedule.run("abc", job=str, should_stop=lambda: False)
    assert ("".join(sorted(executor.started)), executor.most) == ("aaabccc", 2)
    assert {name: end.state for name, end in schedule.failures.items()} == {
        "b": "failed",
        "c": "lost",
    }


def test_a_terminal_gets_a_bar_for_the_sweep_and_one_for_each_run(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen = Console(file=io.StringIO(), force_terminal=True, width=100)
    monkeypatch.setattr(module, "console", screen)
    monkeypatch.setattr(progress, "console", screen)
    with SweepDisplay(dict.fromkeys("abcd", 1000), finished={"a"}) as display:
        display.update("b", Status(600, {"eval_return": -20.0, "eval_success_rate": 0.5}))
        display.update("c", Status(400, {}))
    text = screen.file.getvalue()
    assert "1/4 runs  50%" in text and "c  400/1,000" in text
    assert "b  600/1,000  eval -20.0  success 50%" in text
