"""Computes a value where it is read, in place of storing it, and drops what nobody reads."""

import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import replace

from modularl_td3.capture.cpu.layouts import independent, seen_through, simplified
from modularl_td3.capture.cpu.steps import (
    Buffer,
    Expression,
    Formula,
    LoopNest,
    Matmul,
    Step,
    Store,
    TorchCall,
    View,
    buffers,
    operations,
    substitute,
    views,
)

MOST_OPERATIONS = 16  # in what is inlined; longer chains are left to the fusion of loops


def without_dead_steps(steps: list[Step]) -> list[Step]:
    needed: set[Buffer] = set()
    alive = []
    for step in reversed(steps):
        has_effect = isinstance(step, TorchCall) or (isinstance(step, LoopNest) and step.fault)
        if has_effect or any(b in needed or not b.temporary for b in buffers(step.writes())):
            alive.append(step)
            needed.update(buffers(step.reads()))
    return alive[::-1]


def accesses(steps: list[Step]) -> tuple[dict, dict]:
    """Return the positions of the steps that read each buffer, and of those that write it."""
    readers, writers = defaultdict(list), defaultdict(list)
    for position, step in enumerate(steps):
        for buffer in buffers(step.reads()):
            readers[buffer].append(position)
        for buffer in buffers(step.writes()):
            writers[buffer].append(position)
    return readers, writers


def inlined(steps: list[Step]) -> list[Step]:
    steps = without_dead_steps(steps)
    readers, writers = accesses(steps)
    for position, step in enumerate(steps):
        if not isinstance(step, LoopNest):
            continue
        steps[position] = step = simplified(step)
        target, value = step.stores[0]
        buffer = target.buffer
        if not (step.elementwise and buffer and buffer.temporary and target.shift is None):
            continue
        cheap = _is_cheap(value)
        worthwhile = cheap or (len(readers[buffer]) == 1 and operations(value) <= MOST_OPERATIONS)
        if len(writers[buffer]) > 1 or not worthwhile:
            continue
        # The value stays what it was until one of its sources is written again.
        later = (writers[source] for source in buffers(step.reads()))
        ends = [w[bisect_right(w, position)] for w in later if w and w[-1] > position]
        for reader in readers[buffer]:
            if position < reader <= min(ends, default=math.inf):
                steps[reader] = _inline(step.stores[0], steps[reader], cheap) or steps[reader]
    return without_dead_steps(steps)


def _is_cheap(value: Expression) -> bool:
    """Whether computing it again costs no more than loading it: a constant, copy or cast."""
    if isinstance(value, View):
        return value.shift is None
    if not any(view.buffer for view in views(value)):
        return operations(value) <= 2
    return value.template == "{0}" and _is_cheap(value.operands[0])


def _inline(store: Store, reader: Step, cheap: bool) -> Step | None:
    reads = [view for view in reader.reads() if view.buffer is store.target.buffer]
    values = {}
    for view in reads:
        change = seen_through(store.target, view)
        if change is None:
            return None
        values[view] = substitute(store.value, change)
    repeated = sum(math.prod(view.shape) for view in values) > math.prod(store.target.shape)
    if (repeated and not cheap) or isinstance(reader, TorchCall):
        return None

    if isinstance(reader, Matmul):
        source = store.value
        if isinstance(source, Formula) or source.buffer is None or source.shift is not None:
            return None
        left, right = (values.get(view, view) for view in (reader.left, reader.right))
        return replace(reader, left=left, right=right)
    sources = [view for value in values.values() for view in views(value)]
    if not all(independent(target, view) for target in reader.writes() for view in sources):
        return None
    return reader.with_views(reader.shape, lambda view: values.get(view, view))
