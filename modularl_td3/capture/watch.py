"""Watches a step's Python run, to learn what its graph depends on and what else it does."""

import cProfile
import dis
import gc
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from modularl_td3.capture import faults
from modularl_td3.capture.guard import Guard
from modularl_td3.capture.reads import ANY_NAME, OWN_CODE, Reads, is_framework, is_library
from modularl_td3.internals.pytorch import without_function_modes

DYNAMIC = {"getattr", "setattr", "vars", "attrgetter", "__dict__"}  # take names that are computed
OUTSIDE_WORLD = {"time", "datetime", "posix", "nt", "socket", "queue", "io", "csv"}


class Names(NamedTuple):
    attributes: frozenset[str]
    globals: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()


class Watch:
    """Each function that runs names the globals, and the attributes of its values, that it uses.

    Afterwards `guard` holds those as the step found them, and `outside` names a call that
    printed, wrote a file or read the clock.
    """

    def __init__(self) -> None:
        self.guard = Guard([])
        self.outside: str | None = None
        self.fault: str | None = None  # why `guard` is incomplete
        self._reads = Reads()
        self._followed: dict[FrameType, Names] = {}  # the frames under way whose names count
        self._importing: FrameType | None = None

    @contextmanager
    def following(self, step: object) -> Iterator[None]:
        # With the collector off, its youngest generation is all that the step has made.
        collecting, profiler = gc.isenabled(), sys.getprofile()
        gc.disable()
        gc.collect(0)
        self._reads.follow(step, frozenset())
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if isinstance(profiler, cProfile.Profile):
                profiler.enable()
            self.guard = Guard(self._reads.of_objects_older_than(gc.get_objects(0)))
            self._reads, self._followed = Reads(), {}
            gc.collect(0)
            if collecting:
                gc.enable()

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        if self._importing is not None:
            if frame is not self._importing or event != "return":
                return
            self._importing = None
        if event == "call":
            self._on_call(frame)
        elif event == "return":
            self._followed.pop(frame, None)
            if (names := self._followed.get(frame.f_back)) is not None:  # type: ignore[arg-type]
                self._follow([value], names)
        elif event == "c_call" and frame in self._followed and _reaches_outside(value):
            self.outside = f"{value.__name__} at {frame.f_code.co_filename}:{frame.f_lineno}"

    def _on_call(self, frame: FrameType) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        package = "collections" if module.startswith("namedtuple_") else module.partition(".")[0]
        if module == "torch.serialization":
            self.outside = "torch.save or torch.load"
        elif is_framework(module):  # all that counts there are the settings of a user's objects
            if code.co_argcount and code.co_varnames[0].endswith("self"):
                owner = frame.f_locals.get(code.co_varnames[0])
                if issubclass(type(owner), (nn.Module, Optimizer)) or self._reads.has_met(owner):
                    self._follow([owner], _names(code, package))
        elif package.endswith("importlib"):
            self._importing = frame
        elif "weakref" in package and code.co_name.endswith("remove"):
            return  # a callback, which may interrupt any frame
        elif package not in sys.stdlib_module_names or frame.f_back in self._followed:
            self._followed[frame] = names = _names(code, package)
            values = self._reads.globals(frame.f_globals, names.globals)
            imported = map(sys.modules.get, names.imports)
            self._follow([*values, *imported, *frame.f_locals.values()], names)

    def _follow(self, values: list[Any], names: Names) -> None:
        try:
            with without_function_modes():
                for value in values:
                    self._reads.follow(value, names.attributes)
        except Exception as error:  # it would surface in the middle of the step
            self.fault = self.fault or faults.ours(error)


@cache
def _names(code: CodeType, package: str) -> Names:
    texts = {word for text in code.co_consts if type(text) is str for word in text.split(".")}
    texts = set(filter(str.isidentifier, texts))
    # Its own name finds a method in its class, and so the variables that it closes over.
    attributes = {code.co_name, *code.co_names, *texts}
    if "autograd" in attributes:
        attributes.discard("grad")  # `autograd.grad` reads no tensor's `.grad`
    if is_framework(package):
        return Names(frozenset(attributes))
    steps = [(one.opname, one.argval) for one in dis.get_instructions(code)]
    if not is_library(package):
        attributes.add(OWN_CODE)
    if (OWN_CODE in attributes or package in ("dataclasses", "copy")) and _computes_names(steps):
        attributes.add(ANY_NAME)
    used = {name for step, name in steps if step.endswith("_GLOBAL")}
    imports = tuple(name for step, name in steps if step == "IMPORT_NAME")
    return Names(frozenset(attributes), (*used, *(texts if "globals" in used else ())), imports)


def _computes_names(steps: list[tuple[str, Any]]) -> bool:
    """Whether it uses one of DYNAMIC, other than as `getattr(a.b, "name", 1)`."""
    code = " ".join(name if type(name) is str and name in DYNAMIC else step for step, name in steps)
    plain = r"getattr \w+( LOAD_ATTR)* LOAD_CONST (LOAD_CONST )?(PRE)?CALL"
    return not DYNAMIC.isdisjoint(re.sub(plain, "", code).split())


def _reaches_outside(function: Any) -> bool:
    owner = function.__self__
    kind = owner if isinstance(owner, type) else type(owner)
    module = function.__module__ or kind.__module__
    return function is print or module.lstrip("_") in OUTSIDE_WORLD
