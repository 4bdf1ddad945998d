"""`Captured`: a function that compiles itself, and knows when its graph is out of date."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from modularl_td3.capture.faults import reason
from modularl_td3.capture.guard import Guard, surroundings
from modularl_td3.capture.program import Program, Run, build_program
from modularl_td3.capture.recorder import Recording, as_if_compiling, record
from modularl_td3.capture.threads import alone, capturing, stepping
from modularl_td3.capture.trace import Trace, trace

Value = Tensor | dict[Any, Tensor]

MOST_VARIANTS = 16  # of shapes and settings; beyond this, compiling costs more than it saves


class Variant(NamedTuple):
    guard: Guard
    graph: tuple  # equal for two traces that do the same to the same memory
    held: tuple  # so that nothing else gets the addresses in `graph`
    program: "_Structured"


class Captured:
    """Runs `step` as one compiled graph, with the results and side effects of running it eagerly.

    Arguments are tensors or flat dicts of tensors, and stay unchanged. The result is None, a tensor
    or such a dict, and carries no gradient. `step` may change the tensors it closes over in place.

    Python values are baked into the graph. It is captured anew for arguments of another shape,
    under another default dtype, autocast, gradient mode or interaction type, and when something in
    `watch` changes: an attribute, tensor, submodule or hook, however deep in containers, closures
    and plain objects. A step that a graph cannot repeat runs eagerly, after a warning that says
    why.

    `watch` takes any objects. Not watched are: the attributes that a class or an object names in
    its `unwatched_attributes`, a tuple of strings; lists that turn out to be logs; schedulers, and
    optimisers that the step does not use; the contents of containers above 1000 entries and of
    arrays above 64 KiB; globals and class attributes; and, unless `watch` names them, the insides
    of installed libraries' plain objects and of plain objects that a function is bound to.

    While it is captured, `step` finds `torch.compiler.is_compiling()` true and the distributions'
    argument validation off, and the steps of other threads wait.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        *,
        name: str,
        watch: Iterable[object] = (),
        enabled: bool = True,
    ) -> None:
        self.step = step
        self.name = name
        self.watch = list(watch)
        self.enabled = enabled
        self._guard: Guard | None = None
        self._variants: dict[tuple, Variant] = {}
        self._current: dict[tuple, _Structured] = {}  # the variants of `_guard`
        self._logs: set[str] = set()  # paths, as the guard has them
        self._idle_optimizers: set[str] = set()
        self._unsettled = False  # whether the last rehearsal changed what is watched
        self._repeating = False
        self._repeated: Callable[..., Any] | None = None

    def __call__(self, *arguments: Value) -> Any:
        if capturing():  # as a part of another step, whose graph takes this one in
            return self.step(*arguments)
        with stepping:
            if self._repeated is not None:
                return self._repeated(arguments)
            if not self.enabled:
                return self.step(*arguments)
            program = self._find(arguments)
            if program is None:
                with alone():
                    if not self.enabled:  # another thread may have been here first
                        return self.step(*arguments)
                    program = self._find(arguments)
                    if program is None:
                        return self._capture(arguments)
            if self._repeating:
                self._repeated = program.repeat
            return program.run(arguments)

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Check only the block's first call. The rest must have its shapes and its modules."""
        self._repeating = True
        try:
            yield
        finally:
            self._repeating, self._repeated = False, None

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other tensors, so it starts without graphs."""
        return vars(Captured(self.step, name=self.name, watch=self.watch, enabled=self.enabled))

    def _new_guard(self) -> Guard:
        return Guard(self.watch, self._logs | self._idle_optimizers)

    def _find(self, arguments: tuple[Value, ...]) -> "_Structured | None":
        if self._guard is None or not self._guard.holds():
            self._guard, self._current = self._new_guard(), {}
        signature = _signatures(arguments)
        program = self._current.get(signature)
        if program is None:
            variant = self._variants.get((self._guard.key, signature))
            if variant is not None and variant.guard.arrays_hold():  # a graph may share theirs
                program = self._current[signature] = variant.program
        return program

    def _capture(self, arguments: tuple[Value, ...]) -> Any:
        before = Guard(self.watch, self._logs)
        # A module may keep a template of its layers there, as TorchRL's multi-agent ones do.
        on_meta = [tensor.is_meta for tensor in _flatten(arguments) or before.tensors]
        if on_meta and all(on_meta):
            return self.step(*arguments)
        refusal, rehearsal = None, Recording()
        try:
            with as_if_compiling(), record() as rehearsal:
                result = self.step(*arguments)
        except Exception as error:
            refusal = reason(error)
        if refusal is not None:
            before.restore()
            try:
                result = self.step(*arguments)
            except Exception:  # the step's own fault, in its usual words
                rehearsal.undo()
                raise
            self._give_up(refusal)
            return result

        after = Guard(self.watch, self._logs)
        logs = after.appended(before)
        self._logs |= logs
        changes = [path for path in after.changes(before) if not _within(path, logs)]
        obstacle = rehearsal.obstacle
        if any(map(rehearsal.wrote, _flatten(arguments))):
            obstacle = "it changes the memory of one of its arguments (pass a copy)"
        elif changes and self._unsettled:
            obstacle = _changing(changes[0])
        elif len(self._variants) >= MOST_VARIANTS:
            obstacle = self._too_many_variants()
        self._unsettled = bool(changes)
        if obstacle is not None:
            self._give_up(obstacle)
        # New state cannot be undone, so this call stands, and the next one is captured.
        if obstacle is not None or changes or len(after.tensors) != len(before.tensors):
            return result

        rehearsal.undo()
        self._idle_optimizers = {
            path
            for path, optimizer in after.optimizers.items()
            if not any(rehearsal.wrote(w) for g in optimizer.param_groups for w in g["params"])
        }
        before = self._new_guard()
        try:
            traced = trace(
                lambda *tensors: _flatten([self.step(*_unflatten(arguments, tensors))]),
                _flatten(arguments),
            )
            if changes := self._new_guard().changes(before):
                obstacle = _changing(changes[0])
            elif not all(map(rehearsal.drew_from, traced.generators)):
                obstacle = "it makes a new random generator on every call (make it beforehand)"
        except Exception as error:
            obstacle = reason(error)
        if obstacle is not None:
            before.restore()
            self._give_up(obstacle)
            return self.step(*arguments)
        return self._add_variant(before, traced, arguments, result).run(arguments)

    def _add_variant(
        self, guard: Guard, traced: Trace, arguments: tuple[Value, ...], result: Value | None
    ) -> "_Structured":
        graph = (
            traced.graph.code,
            list(map(id, traced.generators)),
            traced.used,
            tuple(map(_signature, arguments)),
            list(result) if isinstance(result, dict) else None,
            [(t.data_ptr(), t.shape, t.stride(), t.dtype) for t in traced.state],
        )
        twin = next((v for v in reversed(self._variants.values()) if v.graph == graph), None)
        if twin is None:
            program = _Structured(build_program(traced, self.name), traced.used, arguments, result)
        else:
            program = twin.program
            self._logs |= guard.appended(twin.guard)  # they grew, and the step did not care
        self._guard = guard = self._new_guard()
        self._current = {}
        held = (traced.graph, traced.state)
        self._variants[guard.key, _signatures(arguments)] = Variant(guard, graph, held, program)
        return program

    def _too_many_variants(self) -> str:
        changes = self._new_guard().changes(next(reversed(self._variants.values())).guard)
        if not changes:
            return "its arguments' shapes keep changing (use batches of one size)"
        return (
            f"attributes such as {changes[0]} keep changing (keep changing numbers in tensors, and "
            "name attributes that the step does not read in their owner's `unwatched_attributes`)"
        )

    def _give_up(self, obstacle: str) -> None:
        self.enabled = False
        warnings.warn(f"The {self.name} runs eagerly, which is slower: {obstacle}.", stacklevel=4)


def _changing(path: str) -> str:
    return f"it changes {path} on every call (keep it in a buffer, and change that in place)"


def _within(path: str, containers: set[str]) -> bool:
    return any(path == other or path.startswith(f"{other}[") for other in containers)


def _signatures(arguments: tuple[Value, ...]) -> tuple:
    return (surroundings(), *map(_signature, arguments))


def _signature(value: Value) -> tuple:
    if isinstance(value, Tensor):
        return (value.shape, value.dtype, value.device)
    return tuple([(key, t.shape, t.dtype, t.device) for key, t in value.items()])


def _flatten(values: Iterable[Value | None]) -> list[Tensor]:
    tensors: list[Tensor] = []
    for value in values:
        if isinstance(value, dict):
            tensors += value.values()
        elif value is not None:
            tensors.append(value)
    return tensors


def _unflatten(like: Iterable[Value], tensors: Iterable[Tensor]) -> list[Value]:
    rest = iter(tensors)
    return [{key: next(rest) for key in v} if isinstance(v, dict) else next(rest) for v in like]


class _Structured:
    """A program that takes and returns what the step does."""

    def __init__(
        self, program: Program, used: list[int], arguments: tuple[Value, ...], result: Value | None
    ) -> None:
        places = [
            (position, key)
            for position, value in enumerate(arguments)
            for key in (value if isinstance(value, dict) else [None])
        ]
        self._places = [places[index] for index in used]
        self._keys = list(result) if isinstance(result, dict) else None
        self.run, self.repeat = (partial(self._call, function) for function in program)

    def _call(self, function: Run, arguments: tuple) -> Any:
        results = function(
            [arguments[n] if key is None else arguments[n][key] for n, key in self._places]
        )
        if self._keys is not None:
            return dict(zip(self._keys, results, strict=True))
        return results[0] if results else None
