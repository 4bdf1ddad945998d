"""Merges elementwise loops over the same elements, so that values pass in registers."""

import math
from itertools import takewhile

from modularl_td3.capture.cpu.layouts import common_shape, independent, reshaped
from modularl_td3.capture.cpu.steps import LoopNest, Step, TorchCall, buffers, operations

FARTHEST = 400  # steps that a loop may move past, which bounds the time of the search
MOST_OPERATIONS = 400  # in one loop, which bounds the compiler's


class _Entry:
    """A step with what the search asks of it again and again."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.read_views, self.written_views = step.reads(), step.writes()
        self.writes = set(buffers(self.written_views))
        self.touches = self.writes.union(buffers(self.read_views))
        self.size = self.operations = 0  # a size of 0 never fuses
        if isinstance(step, LoopNest) and step.elementwise:
            self.size = math.prod(step.shape)
            self.operations = sum(1 + operations(value) for _, value in step.stores)
        self.streams = {
            view.buffer
            for view in self.read_views + self.written_views
            if view.buffer and view.distinct == self.size
        }

    def depends(self, other: "_Entry") -> bool:
        return not (self.writes.isdisjoint(other.touches) and other.writes.isdisjoint(self.touches))


def fused(steps: list[Step]) -> list[Step]:
    entries = _move([_Entry(step) for step in _draws_first(steps)], forwards=True)
    return [entry.step for entry in _move(entries[::-1], forwards=False)[::-1]]


def _draws_first(steps: list[Step]) -> list[Step]:
    """Random draws read nothing. At the start, in their order, they split no list of kernels."""
    calls = (step for step in steps if isinstance(step, TorchCall))
    draws = dict.fromkeys(takewhile(lambda call: call.fills_new_buffer, calls))
    return [*draws, *(step for step in steps if step not in draws)]


def _move(entries: list[_Entry], *, forwards: bool) -> list[_Entry]:
    """Move each loop down the list into the first that it can join, if nothing is in the way."""
    staying = []
    for position, entry in enumerate(entries):
        end = min(position + FARTHEST, len(entries)) if entry.size else 0
        merged = None
        for place in range(position + 1, end):
            other = entries[place]
            # Unrelated loops stay apart: alone, each is likelier to share its code with others.
            related = entry.size == 1 or not entry.streams.isdisjoint(other.streams)
            if other.size == entry.size and related:
                merged = _merge(entry, other) if forwards else _merge(other, entry)
            if merged is not None:
                entries[place] = merged
            if merged is not None or entry.depends(other):
                break
        if merged is None:
            staying.append(entry)
    return staying


def _merge(first: _Entry, second: _Entry) -> _Entry | None:
    assert isinstance(first.step, LoopNest) and isinstance(second.step, LoopNest)
    shape = common_shape(first.step.shape, second.step.shape)
    if shape is None or first.operations + second.operations > MOST_OPERATIONS:
        return None
    before, after = reshaped(first.step, shape), reshaped(second.step, shape)
    for writer, other, shared in ((before, after, second), (after, before, first)):
        targets = [view for view in writer.writes() if view.buffer in shared.touches]
        accessed = other.reads() + other.writes() if targets else []
        if not all(independent(target, view) for target in targets for view in accessed):
            return None
    return _Entry(LoopNest(shape, before.stores + after.stores))
