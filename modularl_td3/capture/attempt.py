"""One real call of a step, traced, and all that it shows about the step."""

from collections.abc import Callable
from contextlib import nullcontext
from time import perf_counter
from typing import Any

from torch import Tensor

from modularl_td3.capture import faults
from modularl_td3.capture.tracer import Tracer
from modularl_td3.capture.values import Values, flatten, unflatten
from modularl_td3.capture.watch import Watch


class Attempt:
    """Runs the step. If that ends in a `failure`, its work on tensors is undone.

    Attributes:
        result: what the step returned.
        guard: holds the Python values that it read, if it was `watched`.
        changes, effects: those of them that it changed, and all that it did besides its work on
            tensors, in words.
        obstacle: why no graph could repeat its work on tensors.
    """

    def __init__(self, step: Callable[..., Any], arguments: Values, *, watched: bool) -> None:
        self.arguments, self.result, self.failure = arguments, None, None
        self.started = perf_counter()
        self.tracer, watch = Tracer(flatten(arguments)), Watch()
        self.undo = self.tracer.recorder.undo
        try:
            with watch.following(step) if watched else nullcontext():
                self._run(step)
        except BaseException as error:
            self.undo()
            if not isinstance(error, Exception):
                raise
            self.failure = faults.reason(error)
        self.guard, self.changes = watch.guard, watch.guard.changes()
        self.effects = faults.effects(self.changes, watch.outside)
        self.obstacle = self.tracer.recorder.obstacle or watch.fault

    @property
    def description(self) -> str:
        """Equal for two calls that do the same to the same memory."""
        keys = list(self.result) if isinstance(self.result, dict) else None
        return repr(keys) + self.tracer.description()

    def only_fills_caches(self) -> bool:
        """A resumed run fills its caches anew, in a call that the first run compiled.

        So that both round alike, such a call is compiled too.
        """
        if len(self.effects) > len(self.changes) or self.tracer.keeps_data():
            return False
        return all(map(faults.sets_up, self.changes)) or bool(self.tracer.kept())

    def is_on_meta(self) -> bool:
        """Such tensors have no memory for a graph to work on."""
        tensors = flatten([*self.tracer.arguments, *self.tracer.constants])
        return bool(tensors) and all(tensor.is_meta for tensor in tensors)

    def _run(self, step: Callable[..., Any]) -> None:
        def flat_step(*tensors: Tensor) -> list[Tensor]:
            self.result = step(*unflatten(self.arguments, tensors))
            return flatten([self.result])

        results = self.tracer.run(flat_step)
        (self.result,) = unflatten([self.result], results)
        given = [*self.tracer.arguments, *flatten(self.arguments)]
        if any(map(self.tracer.recorder.wrote, given)):
            raise faults.Obstacle("it changes the memory of one of its arguments (pass a copy)")
