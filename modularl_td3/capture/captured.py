"""`Captured`: a function that compiles itself, and knows when its graph is out of date."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from modularl_td3.capture import faults
from modularl_td3.capture.guard import Guard, surroundings
from modularl_td3.capture.program import build_program
from modularl_td3.capture.threads import alone, capturing, stepping
from modularl_td3.capture.trace import as_graph
from modularl_td3.capture.tracer import Tracer
from modularl_td3.capture.values import Structured, Value, flatten, signature, unflatten
from modularl_td3.capture.watch import Watch
from modularl_td3.errors import RunError

# Captures beyond this many, and one more for so many calls, cost more than they save.
MOST_VARIANTS, CALLS_FOR_ANOTHER = 16, 1000
AUDIT_GROWTH, MOST_CALLS_BETWEEN_AUDITS = 32, 2**17

_python_runs = 0  # of all steps. Each may have changed what another one reads.


@dataclass(eq=False)
class Variant:
    """The graph for one signature of the arguments, and one state of what the step reads."""

    signature: tuple
    guard: Guard
    description: str
    held: list[Any]  # so that nothing else gets the memory that the description names
    program: Structured
    calls: int = 1
    next_audit: int = 1


class Captured:
    """Runs `step` as one compiled graph, with the results and side effects of running it eagerly.

    Arguments are tensors or flat dicts of tensors, and stay unchanged. The result is None, a tensor
    or such a dict, and carries no gradient. `step` may change the tensors it closes over in place.

    - Capture. The step runs once, traced and watched. If a graph can repeat it, its work on
      tensors is undone and done by that graph. If not, the step runs eagerly, after a warning.
    - Guard. A graph serves only while each Python value that the step read is unchanged.
    - Audit. The second call, and ever fewer later ones, are traced again and must be the same.

    So the step's Python runs at most once in a call. While traced, it finds
    `torch.compiler.is_compiling()` true, and the steps of other threads wait.
    """

    def __init__(self, step: Callable[..., Any], *, name: str, enabled: bool = True) -> None:
        self.step, self.name, self.enabled = step, name, enabled
        self.variants: list[Variant] = []  # the latest to be used comes first
        self._calls = self._captures = 0
        self._effects: list[str] = []  # of the last capture
        self._repeating = self._undisturbed = False
        self._repeated: Variant | None = None
        self._checked_at = (0, 0)  # `_python_runs` and `_calls`

    def __call__(self, *arguments: Value) -> Any:
        if capturing():  # as a part of another step, whose graph takes this one in
            return self.step(*arguments)
        with stepping:
            self._calls += 1
            if (variant := self._repeated) is not None:
                if self._checked_at[0] == _python_runs and variant.calls != variant.next_audit:
                    variant.calls += 1
                    return variant.program.repeat(arguments)
                self._end_repeats(self._calls - 1)
            variant = self._find(arguments)
            if self.enabled and (variant is None or variant.calls == variant.next_audit):
                with alone():
                    variant = self._find(arguments)  # another thread may have been here first
                    if self.enabled:
                        return self._trace(arguments, variant)
            if variant is None:
                _note_python_run()
                return self.step(*arguments)
            if self._repeating:
                self._repeated, self._checked_at = variant, (_python_runs, self._calls)
            variant.calls += 1
            return variant.program.run(arguments)

    @contextmanager
    def repeating(self, *, undisturbed: bool = True) -> Iterator[None]:
        """Check the guard only at the block's start, and after any step has run its Python.

        All calls in the block must have arguments of one shape. Unless it is `undisturbed`, other
        code runs between them, and it is an error if that has changed what the step reads.
        """
        self._repeating, self._undisturbed = True, undisturbed
        try:
            yield
            self._end_repeats(self._calls)
        finally:
            self._repeating, self._repeated = False, None

    def give_up(self, obstacle: str) -> None:
        """Run eagerly from now on. If the step itself says so, that includes the present call."""
        if self.enabled:
            self.enabled, self.variants = False, []
            warnings.warn(
                f"The {self.name} runs eagerly, which is slower: {obstacle}.", stacklevel=4
            )

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other tensors, so it starts without graphs."""
        return vars(Captured(self.step, name=self.name, enabled=self.enabled))

    def _find(self, arguments: tuple[Value, ...]) -> Variant | None:
        wanted = _signature(arguments) if self.enabled else None
        for variant in self.variants if self.enabled else ():
            if variant.signature == wanted and variant.guard.holds():
                if variant is not self.variants[0]:
                    self.variants = [variant, *(one for one in self.variants if one is not variant)]
                return variant
        return None

    def _end_repeats(self, calls: int) -> None:
        variant, self._repeated = self._repeated, None
        runs, checked = self._checked_at
        unchecked = not self._undisturbed and runs == _python_runs and calls > checked
        if variant and unchecked and not variant.guard.holds():
            raise RunError(faults.changed_unseen(self.name, variant.guard.changes()))

    def _trace(self, arguments: tuple[Value, ...], audited: Variant | None) -> Any:
        """Run the step's Python: for a new variant, or to audit one."""
        tracer, watch, shape = Tracer(flatten(arguments)), Watch(), []

        def step(*tensors: Any) -> list[Any]:
            given = unflatten(arguments, tensors)
            result = self.step(*given)
            shape.append(dict.fromkeys(result) if isinstance(result, dict) else result is not None)
            return flatten([result])

        failure = None
        try:
            with nullcontext() if audited else watch.following(self.step):
                results = tracer.run(step)
            if any(map(tracer.recording.wrote, [*tracer.arguments, *flatten(arguments)])):
                raise faults.Obstacle("it changes the memory of one of its arguments (pass a copy)")
        except BaseException as error:
            tracer.recording.undo()
            if not isinstance(error, Exception):
                raise
            failure = faults.reason(error)
        if failure is not None:
            return self._run_again(arguments, tracer, None if audited else watch, failure)

        if audited:
            program = self._audit(audited, tracer)
        else:
            program = self._capture(arguments, shape[0], tracer, watch)
        if program is None:  # what the step has done stands
            _note_python_run()
            return unflatten(shape, results)[0] if shape[0] is not False else None
        return program.run(arguments)

    def _capture(
        self, arguments: tuple[Value, ...], shape: Any, tracer: Tracer, watch: Watch
    ) -> Structured | None:
        changes = watch.guard.changes()
        effects, before = faults.effects(changes, watch.outside), self._effects
        self._effects, self._captures = effects, self._captures + 1
        # A step may set something up in any way, but not the same thing twice in a row.
        repeated = [effect for effect in effects if effect in before]
        obstacle = tracer.recording.obstacle or watch.fault
        obstacles = [obstacle, *repeated] if repeated or not effects else []
        if self._captures > MOST_VARIANTS + self._calls // CALLS_FOR_ANOTHER:
            latest = self.variants[0].guard.changes() if self.variants else changes
            obstacles.append(faults.keeps_changing(latest))
        for reason in filter(None, obstacles):
            self.give_up(reason)
        # A resumed run fills its caches anew, in a call that the first run compiled.
        fills_caches = all(map(faults.sets_up, changes)) and not (
            watch.outside or tracer.keeps_data()
        )
        if obstacle or not self.enabled or (effects and not fills_caches):
            return None
        tensors = [*tracer.arguments, *flatten(filter(_is_tensor, tracer.constants))]
        if tensors and all(tensor.is_meta for tensor in tensors):
            self._captures -= 1
            return None

        description = repr(shape) + tracer.description()
        twin = next((one for one in self.variants if one.description == description), None)
        try:
            trace = as_graph(tracer, tracer.kept() if effects else {})
        except Exception as error:
            self.give_up(faults.reason(error))
            return None
        tracer.recording.undo()
        if twin is not None and twin.signature == _signature(arguments):
            program = twin.program
        else:
            program = Structured(build_program(trace, self.name), trace.used, arguments, shape)
        if effects:
            _note_python_run()
        else:
            held = tracer.constants
            variant = Variant(_signature(arguments), watch.guard, description, held, program)
            self.variants = [variant, *self.variants[: MOST_VARIANTS - 1]]
        return program

    def _audit(self, variant: Variant, tracer: Tracer) -> Structured | None:
        same = variant.description.endswith(tracer.description()) and variant.guard.holds()
        if not (same and tracer.recording.obstacle is None and self.enabled):
            if variant.calls > 1:
                tracer.recording.undo()
                raise RunError(faults.changed_unseen(self.name, variant.guard.changes()))
            self.give_up(tracer.recording.obstacle or faults.DIFFERS)
            return None
        tracer.recording.undo()
        variant.calls += 1
        growing, steady = variant.calls * AUDIT_GROWTH, variant.calls + MOST_CALLS_BETWEEN_AUDITS
        variant.next_audit = min(growing, steady)
        return variant.program

    def _run_again(
        self, arguments: tuple[Value, ...], tracer: Tracer, watch: Watch | None, failure: str
    ) -> Any:
        """After a trace has failed, and its work on tensors has been undone."""
        changes = watch.guard.changes() if watch else []
        _note_python_run()
        try:
            result = self.step(*arguments)
        except Exception:  # the step's own fault, in its usual words
            tracer.recording.undo()
            raise
        if not all(map(faults.sets_up, changes)):
            raise RunError(faults.ran_twice(self.name, failure, changes))
        self.give_up(failure)
        return result


def _note_python_run() -> None:
    global _python_runs
    _python_runs += 1


def _signature(arguments: tuple[Value, ...]) -> tuple:
    return (surroundings(), *map(signature, arguments))


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "is_meta")
