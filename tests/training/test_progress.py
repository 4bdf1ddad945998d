import io
import math
from types import SimpleNamespace

import pytest
from rich.console import Console

from modularl_td3 import console
from modularl_td3.training import progress as module
from modularl_td3.training.progress import Progress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(module, "seconds_between_tasks", lambda: clock.now)
    return clock


def use_console(monkeypatch, terminal):
    monkeypatch.setenv("TERM", "xterm")
    screen = Console(file=io.StringIO(), force_terminal=terminal, width=100, highlight=False)
    monkeypatch.setattr(module, "console", screen)
    monkeypatch.setattr(console, "console", screen)
    return screen.file


def test_plain_lines_are_few_and_include_the_last(clock, monkeypatch):
    output = use_console(monkeypatch, terminal=False)
    with Progress(2200, start_step=1000) as progress:
        for second in range(1, 13):
            clock.now = second
            progress.note({"episode_return": -150, "eval_return": 0.5 if second == 7 else math.nan})
            progress.update(1000 + 100 * second)
    assert output.getvalue().splitlines() == [
        "step 1,500/2,200  return -150.0  100 steps/s  0:00:07 left",
        "step 2,000/2,200  return -150.0  eval 0.5  100 steps/s  0:00:02 left",
        "step 2,200/2,200  return -150.0  eval 0.5  100 steps/s",
    ]


def test_the_success_rate_and_info_are_shown(clock, monkeypatch):
    output = use_console(monkeypatch, terminal=False)
    monkeypatch.setattr(module, "MOST_INFO_SHOWN", 2)
    with Progress(100, start_step=100) as progress:
        progress.note({"eval_success_rate": 0.75, "loss_actor": 1, "info/x\x1b": 0.5, "info/y": 20})
        progress.note({"info/z": 1})
    expected = r"step 100/100  success 75%  info/x\x1b 0.5  info/y 20.0  and 1 more in metrics.csv"
    assert output.getvalue().splitlines() == [expected]


def test_the_rate_forgets_the_compiler(clock, monkeypatch):
    output = use_console(monkeypatch, terminal=False)
    with Progress(1000) as progress:
        for clock.now, step in [(60, 100), (61, 200)]:
            progress.update(step)
    assert output.getvalue().splitlines()[-1] == "step 200/1,000  100 steps/s  0:00:08 left"


def test_a_terminal_gets_a_bar_with_room_for_a_spinner(clock, monkeypatch):
    output = use_console(monkeypatch, terminal=True)
    with pytest.raises(KeyboardInterrupt), Progress(1000) as progress:
        with console.working("Compiling"):
            clock.now = 2
        progress.note({"episode_return": -20.0, "info/:fire:[b]": 2.0})
        progress.update(500)
        raise KeyboardInterrupt
    text = output.getvalue()
    assert "━" in text and "Compiling: done" in text
    assert "500/1,000  return -20.0  250 steps/s  0:00:02 left" in text
    assert "info/:fire:[b] 2" in text
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")  # the cursor is shown again
