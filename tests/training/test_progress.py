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
    info = r"info: x\x1b 0.5  y 20.0  and 1 more in metrics.csv"
    assert output.getvalue().splitlines() == ["step 100/100  success 75%", info]


def test_info_has_a_plain_line_once_a_minute_and_at_the_end(clock, monkeypatch):
    output = use_console(monkeypatch, terminal=False)
    with Progress(1000) as progress:
        for clock.now in range(10, 140, 10):
            progress.note({"info/x": clock.now})
            progress.update(clock.now)
    shown = [line for line in output.getvalue().splitlines() if "info" in line]
    assert shown == ["info: x 60.0", "info: x 120.0", "info: x 130.0"]


def test_the_rate_spans_whole_bursts_of_updates(clock, monkeypatch):
    """An episode of 1,000 steps takes 5 s to collect, and its updates 15 s."""
    output = use_console(monkeypatch, terminal=False)
    with Progress(4000) as progress:
        for step in range(1, 3001):
            ends = step % 1000 == 0
            clock.now += 0.005 + 15 * ends
            progress.update(step, has_learned=ends)
    lines = output.getvalue().splitlines()
    assert all("  50 steps/s  " in line for line in lines)
    assert [line.split()[1] for line in lines] == ["1,000/4,000", "2,000/4,000", "3,000/4,000"]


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
    assert "info: :fire:[b] 2" in text
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")  # the cursor is shown again
