"""A sweep's progress: bars on a terminal, and a plain line now and then anywhere else."""

import time
from typing import Self

from rich.progress import TaskID

from modularl_td3.console import SECONDS_BETWEEN_LINES, console
from modularl_td3.launch.sweep.job import Status
from modularl_td3.training.progress import Bars, describe_pace, describe_scores


class SweepDisplay:
    """One bar for all runs, and one for each that is under way. `steps` has each run's total."""

    def __init__(self, steps: dict[str, int], finished: set[str]) -> None:
        self._totals = steps
        self._ended = set(finished)
        self._latest: dict[str, Status] = {}
        self._bars = Bars()
        self._whole = self._bars.add_task("", total=1)
        self._tasks: dict[str, TaskID] = {}
        self._gained = 0  # steps that were seen being taken, since `_began`
        self._began: float | None = None
        self._shown, self._shown_at = "", time.monotonic()

    def __enter__(self) -> Self:
        self.refresh()
        if not self._bars.disable:
            self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bars.disable:
            self.refresh()
            self._bars.stop()

    def update(self, name: str, status: Status) -> None:
        before = self._latest.get(name, status)
        self._latest[name] = Status(status.step, before.scores | status.scores)
        self._gained += max(0, status.step - before.step)
        self._began = self._began or time.monotonic()
        if name not in self._tasks:
            self._tasks[name] = self._bars.add_task("", total=self._totals[name])
        self._bars.update(self._tasks[name], completed=status.step, description=self._run(name))

    def end(self, name: str, how: str, *, for_good: bool) -> None:
        if name in self._tasks:
            self._bars.remove_task(self._tasks.pop(name))
            console.print(f"{how}: {self._run(name)}")
        if for_good:
            self._ended.add(name)

    def refresh(self) -> None:
        now, total = time.monotonic(), sum(self._totals.values())
        under_way = (s.step for name, s in self._latest.items() if name not in self._ended)
        done = sum(under_way) + sum(self._totals[name] for name in self._ended)
        rate = self._gained / (now - self._began) if self._began and now > self._began else 0
        parts = [f"{len(self._ended)}/{len(self._totals)} runs", f"{min(done / total, 1):.0%}"]
        line = "  ".join([*parts, *describe_pace(rate, total - done)])
        self._bars.update(self._whole, completed=done / total, description=line)
        is_due = now - self._shown_at >= SECONDS_BETWEEN_LINES and line != self._shown
        if self._bars.disable and is_due:
            console.print(line)
            self._shown, self._shown_at = line, now

    def _run(self, name: str) -> str:
        step, scores = self._latest[name]
        return "  ".join([name, f"{step:,}/{self._totals[name]:,}", *describe_scores(scores)])
