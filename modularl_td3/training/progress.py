"""How far a run is: a bar on a terminal, and a plain line now and then anywhere else."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Self

import rich.progress
from rich.console import RenderableType
from rich.table import Column
from rich.text import Text

from modularl_td3.console import SECONDS_BETWEEN_LINES, console, printable, seconds_between_tasks

SECONDS_BETWEEN_INFO_LINES = 60.0
SECONDS_BETWEEN_SAMPLES = 0.1
# The rate looks back this far, so that it soon forgets the warm-up.
RATE_WINDOW_SECONDS = 10.0
SCORES = {
    "episode_return": "return",
    "eval_return": "eval",
    "eval_success_rate": "success",
    "held_out_loss_qvalue": "held-out loss",
}
MOST_INFO_SHOWN = 8


class Bars(rich.progress.Progress):
    """A bar and a description for each task, and a line of text below them."""

    footer = ""

    def __init__(self) -> None:
        super().__init__(
            rich.progress.BarColumn(bar_width=None, table_column=Column(ratio=1)),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            expand=True,
            refresh_per_second=4,
            redirect_stdout=False,  # or what the user prints would move to stderr
            disable=console.quiet or not console.is_terminal or console.is_dumb_terminal,
        )

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        if self.footer:
            yield Text(self.footer, style="dim")


class Pace:
    """Steps per second, between the ends of batches that were learned from.

    Any other batch is part of the warm-up, or has its updates still to come in a burst.
    """

    def __init__(self, now: float, step: int) -> None:
        self._samples = deque([(now, step)])
        self._latest = (now, step)

    def note(self, now: float, step: int, *, has_learned: bool) -> None:
        samples, self._latest = self._samples, (now, step)
        if has_learned and now - samples[-1][0] >= SECONDS_BETWEEN_SAMPLES:
            samples.append(self._latest)
            while len(samples) > 2 and now - samples[0][0] > RATE_WINDOW_SECONDS:
                samples.popleft()

    @property
    def rate(self) -> float:
        then, first = self._samples[0]
        now, last = self._samples[-1] if len(self._samples) > 1 else self._latest
        return (last - first) / (now - then) if now > then else 0.0


class Progress:
    """Shows the step, the latest scores and `info`, the speed and the time left, on stderr.

    >>> with Progress(total_steps=1000) as progress:
    ...     progress.note({"episode_return": -150.0})
    ...     progress.update(1000)
    """

    def __init__(self, total_steps: int, start_step: int = 0) -> None:
        self.total_steps = total_steps
        self._step = start_step
        self._latest: dict[str, float] = {}
        self._shown_at = self._info_shown_at = seconds_between_tasks()
        self._up_to_date = False
        self._shown_info = ""
        self._pace = Pace(self._shown_at, start_step)
        self._bar = Bars()
        self._interactive = not self._bar.disable
        self._task = self._bar.add_task(self._describe(), total=total_steps, completed=start_step)

    def __enter__(self) -> Self:
        if self._interactive:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._up_to_date:
            self._show()
        if self._interactive:
            self._bar.stop()
        else:
            self._print_info()

    def note(self, row: Mapping[str, float]) -> None:
        """Take a row of metrics. What it lacks, or has as NaN, keeps its last value."""
        self._latest |= {name: value for name, value in row.items() if not math.isnan(value)}
        self._up_to_date = False

    def update(self, step: int, *, has_learned: bool = True) -> None:
        now = seconds_between_tasks()
        self._step, self._up_to_date = step, False
        self._pace.note(now, step, has_learned=has_learned)
        pause = SECONDS_BETWEEN_SAMPLES if self._interactive else SECONDS_BETWEEN_LINES
        if now - self._shown_at >= pause:
            self._show()

    def _show(self) -> None:
        self._shown_at, self._up_to_date = seconds_between_tasks(), True
        if self._interactive:
            self._bar.footer = self._describe_info()
            self._bar.update(self._task, completed=self._step, description=self._describe())
            return
        console.print(f"step {self._describe()}")
        if self._shown_at - self._info_shown_at >= SECONDS_BETWEEN_INFO_LINES:
            self._print_info()

    def _print_info(self) -> None:
        if (info := self._describe_info()) != self._shown_info:
            console.print(info)
            self._shown_info, self._info_shown_at = info, self._shown_at

    def _describe(self) -> str:
        parts = [f"{self._step:,}/{self.total_steps:,}", *describe_scores(self._latest)]
        return "  ".join([*parts, *describe_pace(self._pace.rate, self.total_steps - self._step)])

    def _describe_info(self) -> str:
        parts = [
            f"{printable(name.removeprefix('info/'))} {format_return(value)}"
            for name, value in self._latest.items()
            if name.startswith("info/")
        ]
        if len(parts) > MOST_INFO_SHOWN:
            parts[MOST_INFO_SHOWN:] = [f"and {len(parts) - MOST_INFO_SHOWN} more in metrics.csv"]
        return f"info: {'  '.join(parts)}" if parts else ""


def describe_pace(rate: float, steps_left: int) -> list[str]:
    if not rate:
        return []
    left = timedelta(seconds=min(math.ceil(steps_left / rate), 10**10))
    speed = f"{rate:,.{0 if rate >= 10 else 2}f} steps/s"
    return [speed, f"{left} left"] if steps_left > 0 else [speed]


def describe_scores(row: Mapping[str, float]) -> list[str]:
    return [
        f"{word} {f'{row[name]:.0%}' if word == 'success' else format_return(row[name])}"
        for name, word in SCORES.items()
        if name in row
    ]


def format_return(value: float) -> str:
    """One decimal for returns in the hundreds, and three digits for small ones."""
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"
