"""Says why a step cannot be a graph, and whether the step or its capture is at fault."""

import os
import traceback
from pathlib import Path

import torch

from modularl_td3.capture import reads
from modularl_td3.capture.guard import Read, entries

PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
PYTORCH = f"{Path(torch.__file__).parent}{os.sep}"

DIFFERS = "its second call did other things than its first (keep what changes in a tensor)"
CHANGING = "it changes {} on every call (keep that in a buffer, and change it in place)"
EFFECTS: dict[object, str] = {
    reads.random_state: "it draws Python's or NumPy's random numbers from {} (use torch's)",
    reads.position: "it reads the iterator {} (count in a buffer)",
    reads.too_large: "it reads {}, which is too large to check on every call (make it a tensor)",
}


class Obstacle(Exception):
    """Something in a step that a graph cannot repeat. The text goes on from "runs eagerly: "."""


def reason(error: Exception) -> str:
    """Explain an error that came from capturing a step which runs without one."""
    if isinstance(error, Obstacle):
        return str(error)
    what, file = _described(error)
    if file.startswith(PACKAGE):
        return ours(error)
    return f"it fails while torch.compiler.is_compiling() is true ({what})"


def ours(error: Exception) -> str:
    return (
        f"modularl_td3 failed to capture it on PyTorch {torch.__version__} "
        f"({_described(error)[0]}). The fault is ours, so please report it"
    )


def _described(error: Exception) -> tuple[str, str]:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    frame = next(frame for frame in frames if not frame.filename.startswith(PYTORCH))
    return f"{summary(error)}, at {frame.filename}:{frame.lineno}", frame.filename


def effects(changes: list[Read], outside: str | None) -> list[str]:
    """Name what a call did besides its work on tensors."""
    named = [EFFECTS.get(change.look, CHANGING).format(change.label) for change in changes]
    return named + [f"it calls {outside} (do that outside the step)"] * bool(outside)


def sets_up(change: Read) -> bool:
    """Whether it looks like filling a cache or setting a flag, and not like counting or logging."""
    now = change.look(*change.where)
    if change.look is entries:
        pairs = zip(change.value, now, strict=False)
        return all(old is new or type(old) is not type(new) for old, new in pairs)
    if len(change.where) == 1:
        return change.look is len and isinstance(change.where[0], dict)
    return type(now) is not type(change.value) or isinstance(now, bool)


def keeps_changing(changes: list[Read]) -> str:
    if not changes:
        return "its arguments' shapes keep changing (use batches of one size)"
    return f"values such as {changes[0].label} keep changing (keep changing numbers in tensors)"


def changed_unseen(name: str, changes: list[Read]) -> str:
    what = changes[0].label if changes else "Something outside Python's objects"
    return (
        f"{what} changed while the compiled {name} went on with its old value, so the last "
        "results may be wrong. Keep it in a tensor and change that in place, or use compile=False."
    )


def ran_twice(name: str, failure: str, changes: list[Read]) -> str:
    return (
        f"The {name} cannot be compiled: {failure}. The attempt changed {changes[0].label} once "
        "too often, so start again with compile=False."
    )


def summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
