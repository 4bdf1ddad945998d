"""Keeps so many jobs going until all have ended, whatever carries them out."""

import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from modularl_td3.console import alert
from modularl_td3.launch.sweep.display import SweepDisplay
from modularl_td3.launch.sweep.job import Ended, Event, Job, Status, Warned

SECONDS_BETWEEN_LOOKS = 0.25


class Executor(Protocol):
    attempts: int  # for a run whose process is lost

    def start(self, job: Job) -> None: ...

    def events(self, seconds: float) -> Iterator[tuple[str, Event]]:
        """Wait so long at most, and yield what has happened. A job's last event is `Ended`."""

    def stop(self) -> None:
        """Ask every job to save and end."""

    def close(self) -> None:
        """End the remaining jobs at once."""


class Schedule:
    """`failures` has the runs that ended short of their steps although nobody stopped the sweep."""

    def __init__(self, executor: Executor, display: SweepDisplay, jobs: int) -> None:
        self._executor, self._display, self._jobs = executor, display, jobs
        self._waiting: deque[str] = deque()
        self._running: set[str] = set()
        self._attempts: Counter[str] = Counter()
        self._warnings: set[str] = set()
        self.failures: dict[str, Ended] = {}

    def run(
        self, names: Iterable[str], job: Callable[[str], Job], should_stop: Callable[[], bool]
    ) -> None:
        self._waiting.extend(names)
        has_stopped = False
        while self._running or (self._waiting and not should_stop()):
            while self._waiting and len(self._running) < self._jobs and not should_stop():
                name = self._waiting.popleft()
                self._executor.start(job(name))
                self._running.add(name)
                self._attempts[name] += 1
            if should_stop() and not has_stopped:
                self._executor.stop()
                has_stopped = True
            for name, event in self._executor.events(SECONDS_BETWEEN_LOOKS):
                if isinstance(event, Warned):
                    self._warn_once(event.text)
                elif isinstance(event, Ended):
                    self._end(name, event, should_stop())
                elif isinstance(event, Status) and name in self._running:
                    self._display.update(name, event)
            self._display.refresh()

    def _end(self, name: str, ended: Ended, is_stopping: bool) -> None:
        self._running.remove(name)
        is_cut_off = ended.state in ("stopped", "lost")
        if ended.state == "finished":
            self._display.end(name, "Finished", for_good=True)
        elif is_cut_off and is_stopping:
            self._display.end(name, "Stopped", for_good=False)
        elif is_cut_off and self._attempts[name] < self._executor.attempts:
            self._display.end(name, "Lost", for_good=False)
            warnings.warn(
                f"{name} is resumed from its last checkpoint. {ended.reason}", stacklevel=1
            )
            self._waiting.appendleft(name)
        else:
            self._display.end(name, "Failed", for_good=True)
            same = (other for other, then in self.failures.items() if then == ended)
            first = next(same, None)
            alert(f"{name} failed, as {first} did." if first else f"{name} failed. {ended.reason}")
            self.failures[name] = ended

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            warnings.warn(text, stacklevel=1)
