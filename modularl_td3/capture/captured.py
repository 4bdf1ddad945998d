"""`Captured`: a function that compiles itself, and knows when its graph is out of date."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from modularl_td3.capture.guard import Guard
from modularl_td3.capture.program import Program, build_program, summary
from modularl_td3.capture.recorder import as_if_compiling, record
from modularl_td3.capture.threads import alone, capturing, stepping
from modularl_td3.capture.trace import trace

Value = Tensor | dict[Any, Tensor]

MOST_VARIANTS = 16  # of shapes and settings; beyond this, compiling costs more than it saves


class Captured:
    """Runs `step` as one compiled graph, with the results and side effects of running it eagerly.

    Arguments are tensors or flat dicts of tensors, and stay unchanged. The result is None, a tensor
    or such a dict, and carries no gradient. `step` may change the tensors it closes over in place.

    Python numbers are baked into the graph. It is captured anew for arguments of another shape, and
    when a module in `watch` gets another tensor, submodule, hook or scalar attribute. A step that a
    graph cannot repeat runs eagerly, after a warning that says why.

    While it is captured, `step` finds `torch.compiler.is_compiling()` true and the distributions'
    argument validation off, and the steps of other threads wait.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        *,
        name: str,
        watch: Iterable[nn.Module] = (),
        enabled: bool = True,
    ) -> None:
        self.step = step
        self.name = name
        self.watch = list(watch)
        self.enabled = enabled
        self._guard: Guard | None = None
        self._variants: dict[tuple, tuple[Guard, Callable[..., Any]]] = {}
        self._current: dict[tuple, Callable[..., Any]] = {}  # the variants of `_guard`
        self._just_allocated = False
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
            run = self._find(arguments)
            if run is None:
                with alone():
                    if not self.enabled:  # another thread may have been here first
                        return self.step(*arguments)
                    run = self._find(arguments)
                    if run is None:
                        return self._capture(arguments)
            if self._repeating:
                self._repeated = run
            return run(arguments)

    def _find(self, arguments: tuple[Value, ...]) -> Callable[..., Any] | None:
        if self._guard is None or not self._guard.holds():
            self._guard, self._current = Guard(self.watch), {}
        signature = tuple(map(_signature, arguments))
        if signature not in self._current:
            if (self._guard.key, signature) not in self._variants:
                return None
            self._current[signature] = self._variants[self._guard.key, signature][1]
        return self._current[signature]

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

    def _capture(self, arguments: tuple[Value, ...]) -> Any:
        before, signature = Guard(self.watch), tuple(map(_signature, arguments))
        if any(tensor.is_meta for tensor in (*_flatten(arguments), *before.tensors)):
            return self.step(*arguments)
        try:
            with as_if_compiling(), record() as rehearsal:
                result = self.step(*arguments)
        except Exception as error:
            refusal = summary(error)
        else:
            refusal = None
        if refusal is not None:
            before.restore()
            with record():  # a fault of the step's own is raised here, in its usual words
                result = self.step(*arguments)
            self._give_up(f"it fails while torch.compiler.is_compiling() is true ({refusal})")
            return result
        guard = Guard(self.watch)
        allocated = guard.tensor_key != before.tensor_key

        obstacle = rehearsal.obstacle
        if allocated and self._just_allocated:
            obstacle = "it replaces a module's tensor on every call (change the tensor in place)"
        elif len(self._variants) >= MOST_VARIANTS:
            obstacle = "its shapes or attributes keep changing (keep changing numbers in tensors)"
        self._just_allocated = allocated
        if obstacle is not None:
            self._give_up(obstacle)
        if obstacle is not None or allocated:  # new state cannot be undone, so this call stands
            return result

        rehearsal.undo()
        try:
            traced = trace(
                lambda *tensors: _flatten([self.step(*_unflatten(arguments, tensors))]),
                _flatten(arguments),
            )
            if Guard(self.watch).key != guard.key:
                obstacle = "it changes a module's Python attribute on every call (use a buffer)"
        except Exception as error:  # the rehearsal ran, so the fault lies with tracing
            obstacle = f"tracing it failed ({summary(error)})"
        if obstacle is not None:
            before.restore()
            self._give_up(obstacle)
            return self.step(*arguments)

        run = _with_structure(build_program(traced, self.name), traced.used, result)
        self._variants[guard.key, signature] = (guard, run)
        return run(arguments)

    def _give_up(self, obstacle: str) -> None:
        self.enabled = False
        warnings.warn(f"The {self.name} runs eagerly, which is slower: {obstacle}.", stacklevel=4)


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


def _with_structure(program: Program, used: list[int], like: Value | None) -> Callable[..., Any]:
    keys = list(like) if isinstance(like, dict) else None

    def run(arguments: tuple[Value, ...]) -> Any:
        tensors = _flatten(arguments)
        results = program([tensors[index].contiguous() for index in used])
        if keys is not None:
            return dict(zip(keys, results, strict=True))
        return results[0] if results else None

    return run
