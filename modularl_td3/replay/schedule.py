"""How many updates a replay buffer gets."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from modularl_td3 import checks
from modularl_td3.errors import InputError


@dataclass(frozen=True)
class UpdateSchedule:
    """Counts the updates that are due: `updates` of them for each `every` environment steps.

    Fractions of an update add up. The schedule has no state, and its totals are the same however
    the steps are cut into batches.

    >>> bursts = UpdateSchedule(10, every=20)
    >>> bursts.due(0, 19), bursts.due(19, 20), bursts.due(20, 70)
    (0, 10, 20)
    >>> UpdateSchedule(0.25).due(0, 10)
    2
    """

    updates: float
    every: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.updates < math.inf:
            raise InputError(f"updates is {self.updates!r}, but must be finite and at least 0.")
        checks.count("every", self.every, least=1)

    def due(self, start_step: int, end_step: int) -> int:
        """Return the updates earned while the step count went from `start_step` to `end_step`."""
        if end_step < start_step:
            raise InputError(f"end_step {end_step} is before start_step {start_step}. Swap them.")
        return self._total(end_step) - self._total(start_step)

    def _total(self, step: int) -> int:
        return step // self.every * self._rate.numerator // self._rate.denominator

    @cached_property
    def _rate(self) -> Fraction:
        # In floats, 100 steps at 0.29 would come to 28.999... updates.
        return Fraction(float(self.updates)).limit_denominator(10**9)
