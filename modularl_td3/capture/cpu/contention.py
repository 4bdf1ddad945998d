"""Runs a list of kernels on one thread while more would be slower.

OpenMP's threads spin until all have arrived. If one of them has no core, as beside a second
training run, each call takes a time slice of the scheduler. The results are the same either way.
"""

import math
from time import perf_counter

MOST_CREDIT, MOST_DEBT = 0.05, 0.01  # seconds that the team has saved or lost
PAUSE = 50  # the time on one thread, as a multiple of the debt
LONGEST_PAUSE = 5.0
PROBE_EVERY, FIRST_PROBE = 512, 16  # calls; a probe runs on one thread, to time it


class ThreadChoice:
    """Compares the team's time for one list with one thread's best."""

    def __init__(self) -> None:
        self._calls, self._alone = 0, math.inf
        self._credit = self._start = self._paused_until = 0.0

    def start(self, threads: int) -> int:
        """Return how many of the threads the next call should take."""
        self._calls += 1
        self._start = perf_counter()
        is_probe = self._calls % PROBE_EVERY == FIRST_PROBE
        return 1 if is_probe or self._start < self._paused_until else threads

    def stop(self, threads: int) -> None:
        now = perf_counter()
        if threads == 1:
            self._alone = min(self._alone, now - self._start)
            return
        self._credit = min(self._credit + self._alone - (now - self._start), MOST_CREDIT)
        if self._credit < -MOST_DEBT:
            self._paused_until = now + min(-PAUSE * self._credit, LONGEST_PAUSE)
            self._credit = 0.0
