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

from modularl_td3.console import console, printable, seconds_between_tasks

SECONDS_BETWEEN_LINES = 5.0
SECONDS_BETWEEN_SAMPLES = 0.1
# The rate looks back this far, so that it soon forgets the warm-up.
RATE_WINDOW_SECONDS = 10.0
SCORES = {"episode_return": "return", "eval_return": "eval", "eval_success_rate": "success"}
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
        self._samples: deque[tuple[float, int]] = deque()  # (time, step)
        self._bar = Bars()
        self._interactive = not self._bar.disable
        self._task = self._bar.add_task(self._describe(), total=total_steps, completed=start_step)

    def __enter__(self) -> Self:
        self._shown_at = self._updated_at = seconds_between_tasks()
        self._up_to_date = False
        self._samples.append((self._updated_at, self._step))
        if self._interactive:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._up_to_date:
            self._show()
        if self._interactive:
            self._bar.stop()

    def note(self, row: Mapping[str, float]) -> None:
        """Take a row of metrics. What it lacks, or has as NaN, keeps its last value."""
        self._latest |= {name: value for name, value in row.items() if not math.isnan(value)}
        self._up_to_date = False

    def update(self, step: int) -> None:
        now = self._updated_at = seconds_between_tasks()
        self._step = step
        self._up_to_date = False

        if now - self._samples[-1][0] < SECONDS_BETWEEN_SAMPLES:
            return
        self._samples.append((now, step))
        while len(self._samples) > 2 and now - self._samples[0][0] > RATE_WINDOW_SECONDS:
            self._samples.popleft()
        if self._interactive or now - self._shown_at >= SECONDS_BETWEEN_LINES:
            self._show()

    def _show(self) -> None:
        if self._interactive:
            self._bar.footer = self._describe_info()
            self._bar.update(self._task, completed=self._step, description=self._describe())
        else:
            console.print(f"step {self._describe()}  {self._describe_info()}".rstrip())
        self._shown_at, self._up_to_date = self._updated_at, True

    def _describe(self) -> str:
        parts = [f"{self._step:,}/{self.total_steps:,}", *describe_scores(self._latest)]
        return "  ".join([*parts, *describe_pace(self._rate(), self.total_steps - self._step)])

    def _describe_info(self) -> str:
        parts = [
            f"{printable(name)} {format_return(value)}"
            for name, value in self._latest.items()
            if name.startswith("info/")
        ]
        if len(parts) > MOST_INFO_SHOWN:
            parts[MOST_INFO_SHOWN:] = [f"and {len(parts) - MOST_INFO_SHOWN} more in metrics.csv"]
        return "  ".join(parts)

    def _rate(self) -> float:
        if not self._samples:
            return 0.0
        then, step = self._samples[0]
        return (self._step - step) / (self._updated_at - then) if self._updated_at > then else 0.0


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
