"""`Captured`: a function that compiles itself, and knows when its graph is out of date."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from modularl_td3.capture import faults
from modularl_td3.capture.attempt import Attempt
from modularl_td3.capture.guard import Guard
from modularl_td3.capture.program import build_program
from modularl_td3.capture.threads import alone, capturing, stepping
from modularl_td3.capture.trace import as_graph
from modularl_td3.capture.values import Structured, Value, Values, signature
from modularl_td3.errors import RunError

# Captures beyond this many, and one more for so many calls, cost more than they save.
MOST_VARIANTS, CALLS_FOR_ANOTHER = 16, 1000
# The calls between audits grow by this factor, until audits take this share of the time.
AUDIT_GROWTH, AUDIT_SHARE = 32, 1 / 300
# Where other code runs between calls, the guard is checked on each of the first calls, and then at
# an interval, which is prime so as not to keep step with that code.
PROBATION, CHECK_EVERY = 256, 61

_python_runs = 0  # of all steps. Each may have changed what another one reads.


@dataclass(eq=False)
class Variant:
    """The graph for one signature of the arguments, and one state of what the step reads."""

    signature: tuple
    description: str
    guard: Guard
    held: list[Any]  # so that nothing else gets the memory that the description names
    program: Structured
    calls: int = 1
    next_audit: int = 1
    audited_at: tuple[float, int] = (0, 0)  # by the clock, and in calls


@dataclass
class _Repeats:
    undisturbed: bool
    variant: Variant | None = None  # whose guard has held
    python_runs: int = 0  # by then
    until: int = 0  # the count of its calls at which it is checked again
    unchecked: Values | None = None  # the arguments of its latest call since


class Captured:
    """Runs `step` as one compiled graph, with the results and side effects of running it eagerly.

    Arguments are tensors, flat dicts of tensors or constants, and stay unchanged. The result is
    None, a tensor or such a dict, without a gradient. `step` may change other tensors in place.

    - Capture. The step runs once, traced and watched. If a graph can repeat it, its work on
      tensors is undone and done by that graph. If not, the step runs eagerly, after a warning.
    - Guard. A graph serves while each Python value that the step read is unchanged. That is
      checked before each call, except under `repeating` and `pin`.
    - Audit. The second call, and ever fewer later ones, are traced again and must be the same.

    So the step's Python runs at most once in a call. While traced, it finds
    `torch.compiler.is_compiling()` true, and the steps of other threads wait.
    """

    def __init__(
        self, step: Callable[..., Any], *, name: str, enabled: bool = True, audits: bool = True
    ) -> None:
        """Without `audits`, only the second call is traced again, so no later one is slow."""
        self.step, self.name, self.enabled, self.audits = step, name, enabled, audits
        self.variants: list[Variant] = []  # the latest to be used comes first
        self._calls = self._captures = 0
        self._effects: list[str] = []  # of the last capture
        self._repeats: _Repeats | None = None
        self._pinned: Structured | None = None
        self._is_volatile = False  # whether other code has changed what it reads, in a block

    def __call__(self, *arguments: Value) -> Any:
        if self._pinned is not None:
            return self._pinned.run(arguments)
        if capturing():  # as a part of another step, whose graph takes this one in
            return self.step(*arguments)
        with stepping:
            self._calls += 1
            repeats = self._repeats
            variant = repeats.variant if repeats and repeats.python_runs == _python_runs else None
            if repeats and variant and variant.calls < repeats.until:
                variant.calls, repeats.unchecked = variant.calls + 1, arguments
                return variant.program.repeat(arguments)
            has_held = repeats is not None and self._verify(repeats)
            variant = self.variants[0] if has_held else self._find(arguments)
            if self.enabled and (variant is None or variant.calls == variant.next_audit):
                with alone():
                    variant = self._find(arguments)  # another thread may have been here first
                    if self.enabled:
                        return self._trace(arguments, variant)
            if variant is None:
                _note_python_run()
                return self.step(*arguments)
            if repeats is not None:
                is_trusted = variant.calls >= PROBATION and not self._is_volatile
                trusted = variant.next_audit if repeats.undisturbed else CHECK_EVERY * is_trusted
                repeats.until = min(variant.calls + trusted, variant.next_audit)
                repeats.variant, repeats.python_runs = variant, _python_runs
            variant.calls += 1
            return variant.program.run(arguments)

    @contextmanager
    def repeating(self, *, undisturbed: bool = True) -> Iterator[None]:
        """Skip most checks of the guard, among calls whose arguments have one shape.

        Unless the block is `undisturbed`, other code runs between the calls. If that turns out to
        have changed the step after a check was skipped, it is an error.
        """
        self._repeats = _Repeats(undisturbed)
        try:
            yield
            self._verify(self._repeats)
        finally:
            self._repeats = None

    def pin(self) -> None:
        """Run the latest graph from now on, with no guard, no audit and no wait for other threads.

        Only for a step whose objects nothing else can reach.
        """
        if self.variants and self.variants[0].calls > 1:
            self._pinned = self.variants[0].program

    def give_up(self, obstacle: str) -> None:
        """Run eagerly from now on. If the step itself says so, that includes the present call."""
        if self.enabled:
            self.enabled, self.variants = False, []
            warnings.warn(
                f"The {self.name} runs eagerly, which is slower: {obstacle}.", stacklevel=4
            )

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other tensors, so it starts without graphs."""
        return vars(Captured(self.step, name=self.name, enabled=self.enabled, audits=self.audits))

    def _find(self, arguments: Values) -> Variant | None:
        wanted = signature(arguments) if self.variants else None
        for variant in self.variants if self.enabled else ():
            if variant.signature == wanted and variant.guard.holds():
                if variant is not self.variants[0]:
                    self.variants = [variant, *(one for one in self.variants if one is not variant)]
                return variant
        return None

    def _verify(self, repeats: "_Repeats") -> bool:
        """Return whether it has checked the latest variant's guard, and found that it holds."""
        variant, unchecked = repeats.variant, repeats.unchecked
        repeats.variant = repeats.unchecked = None
        # After another step's Python, a change is that step's, and no call has run since.
        if variant is None or repeats.undisturbed or repeats.python_runs != _python_runs:
            return False
        if variant.guard.holds():
            return variant in self.variants[:1] and unchecked is not None
        self._is_volatile = True
        if unchecked is not None:
            with alone():
                attempt = Attempt(self.step, unchecked, watched=True)
                attempt.undo()
            if attempt.failure or attempt.effects or attempt.description != variant.description:
                raise RunError(faults.changed_unseen(self.name, variant.guard.changes()))
        return False

    def _trace(self, arguments: Values, audited: Variant | None) -> Any:
        """Run the step's Python: for a new variant, or to audit one."""
        attempt = Attempt(self.step, arguments, watched=audited is None)
        if attempt.failure is not None:
            return self._run_again(attempt, attempt.failure)
        program = self._capture(attempt) if audited is None else self._audit(audited, attempt)
        if program is None or attempt.effects:
            _note_python_run()
        return attempt.result if program is None else program.run(arguments)

    def _capture(self, attempt: Attempt) -> Structured | None:
        """Undo the attempt and return a program that repeats it, or else let it stand."""
        if reason := self._reason_to_give_up(attempt):
            self.give_up(reason)
        has_effects = attempt.effects and not attempt.only_fills_caches()
        if not self.enabled or has_effects or attempt.obstacle or attempt.is_on_meta():
            return None
        try:
            trace = as_graph(attempt.tracer, attempt.tracer.kept() if attempt.effects else {})
        except Exception as error:
            self.give_up(faults.reason(error))
            return None
        attempt.undo()

        key = signature(attempt.arguments), attempt.description
        twins = (one.program for one in self.variants if (one.signature, one.description) == key)
        program = next(twins, None) or Structured(
            build_program(trace, self.name), trace.used, attempt.arguments, attempt.result
        )
        if not attempt.effects:
            variant = Variant(*key, attempt.guard, attempt.tracer.constants, program)
            self.variants = [variant, *self.variants[: MOST_VARIANTS - 1]]
        return program

    def _reason_to_give_up(self, attempt: Attempt) -> str | None:
        before, self._effects = self._effects, attempt.effects
        self._captures += not attempt.is_on_meta()
        if self._captures > MOST_VARIANTS + self._calls // CALLS_FOR_ANOTHER:
            changes = self.variants[0].guard.changes() if self.variants else attempt.changes
            return faults.keeps_changing(changes)
        # A step may set something up in any way, but not the same thing twice in a row.
        if repeated := [effect for effect in attempt.effects if effect in before]:
            return attempt.obstacle or repeated[0]
        return None if attempt.effects else attempt.obstacle

    def _audit(self, variant: Variant, attempt: Attempt) -> Structured | None:
        same = attempt.description == variant.description and variant.guard.holds()
        if not (same and self.enabled and attempt.obstacle is None):
            if variant.calls == 1:  # so no call has run on old values
                self.give_up(attempt.obstacle or faults.DIFFERS)
                return None
            attempt.undo()
            raise RunError(faults.changed_unseen(self.name, variant.guard.changes()))
        attempt.undo()
        variant.calls += 1
        (then, calls_then), now = variant.audited_at, perf_counter()
        period = (attempt.started - then) / (variant.calls - calls_then)
        affordable = (now - attempt.started) / AUDIT_SHARE / period if calls_then else math.inf
        gap = min(variant.calls * (AUDIT_GROWTH - 1), max(affordable, AUDIT_GROWTH))
        gap = gap if self.audits else sys.maxsize
        variant.next_audit, variant.audited_at = variant.calls + int(gap), (now, variant.calls)
        return variant.program

    def _run_again(self, attempt: Attempt, failure: str) -> Any:
        _note_python_run()
        try:
            result = self.step(*attempt.arguments)
        except Exception:  # the step's own fault, in its usual words
            attempt.undo()
            raise
        if not all(map(faults.sets_up, attempt.changes)):
            raise RunError(faults.ran_twice(self.name, failure, attempt.changes))
        self.give_up(failure)
        return result


def _note_python_run() -> None:
    global _python_runs
    _python_runs += 1
