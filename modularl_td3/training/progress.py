"""How far a run is: a bar on a terminal, and a plain line now and then anywhere else."""

import math
from collections import deque
from datetime import timedelta
from typing import Self

import rich.progress
from rich.table import Column

from modularl_td3.console import console, seconds_between_tasks

SECONDS_BETWEEN_LINES = 5.0
SECONDS_BETWEEN_SAMPLES = 0.1
# The rate looks back this far, so that it soon forgets the warm-up.
RATE_WINDOW_SECONDS = 10.0


class Progress:
    """Shows the step, the latest returns, the speed and the time left, on stderr.

    >>> with Progress(total_steps=1000) as progress:
    ...     progress.update(1000, episode_return=-150.0)
    """

    def __init__(self, total_steps: int, start_step: int = 0) -> None:
        self.total_steps = total_steps
        self._step = start_step
        self._returns: dict[str, float] = {}
        self._samples: deque[tuple[float, int]] = deque()  # (time, step)
        self._interactive = console.is_terminal and not console.is_dumb_terminal
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=None, table_column=Column(ratio=1)),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            expand=True,
            refresh_per_second=4,
            redirect_stdout=False,  # or what the user prints would move to stderr
        )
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

    def update(
        self, step: int, episode_return: float | None = None, eval_return: float | None = None
    ) -> None:
        """Record the run's step. A return that is None or NaN keeps its last value."""
        now = self._updated_at = seconds_between_tasks()
        self._step = step
        self._up_to_date = False
        for name, value in (("return", episode_return), ("eval", eval_return)):
            if value is not None and not math.isnan(value):
                self._returns[name] = value

        if now - self._samples[-1][0] < SECONDS_BETWEEN_SAMPLES:
            return
        self._samples.append((now, step))
        while len(self._samples) > 2 and now - self._samples[0][0] > RATE_WINDOW_SECONDS:
            self._samples.popleft()
        if self._interactive or now - self._shown_at >= SECONDS_BETWEEN_LINES:
            self._show()

    def _show(self) -> None:
        if self._interactive:
            self._bar.update(self._task, completed=self._step, description=self._describe())
        else:
            console.print(f"step {self._describe()}")
        self._shown_at, self._up_to_date = self._updated_at, True

    def _describe(self) -> str:
        parts = [f"{self._step:,}/{self.total_steps:,}"]
        parts += [f"{name} {format_return(value)}" for name, value in self._returns.items()]
        if rate := self._rate():
            parts.append(f"{rate:,.{0 if rate >= 10 else 2}f} steps/s")
            if self._step < self.total_steps:
                seconds = math.ceil((self.total_steps - self._step) / rate)
                parts.append(f"{timedelta(seconds=min(seconds, 10**10))} left")
        return "  ".join(parts)

    def _rate(self) -> float:
        if not self._samples:
            return 0.0
        then, step = self._samples[0]
        return (self._step - step) / (self._updated_at - then) if self._updated_at > then else 0.0


def format_return(value: float) -> str:
    """One decimal for returns in the hundreds, and three digits for small ones."""
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"
