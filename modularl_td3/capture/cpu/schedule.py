"""Shares the steps of a list among threads, by playing it through with estimated durations.

Independent steps, such as those of two critics, run side by side and keep their data in their own
core's cache. A step is divided only if it is long, or if a thread would be idle.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from modularl_td3.capture.cpu.layouts import byte_range
from modularl_td3.capture.cpu.steps import Buffer, Step

# Work is counted in operations on one element, of which a core does about 50 in a nanosecond.
LEAST_TO_DIVIDE, ALWAYS_DIVIDED = 1 << 18, 1 << 23
HANDOVER = 1 << 17  # the delay when a step needs what another thread has written
CANDIDATES = 24  # of the steps that are ready, which bounds the time of the search


class Size(NamedTuple):
    tasks: int
    grain: int  # threads divide the tasks at multiples of this
    work: int


class Part(NamedTuple):
    step: int
    begin: int
    end: int
    thread: int = 0
    waits: tuple[int, ...] = ()  # for the parts at these places


def predecessors(
    steps: list[Step], memory: Callable[[Buffer], Hashable] = lambda buffer: buffer
) -> Iterator[tuple[list[int], int]]:
    """Yield the steps that each one waits for directly, and as bits all that come before it."""
    earlier: dict[Hashable, list[tuple[int, range, bool]]] = defaultdict(list)
    ancestors: list[int] = []
    checks: set[int] = set()  # a fault must stop all later changes of state
    for position, step in enumerate(steps):
        uses = [(view, False) for view in step.reads()] + [(view, True) for view in step.writes()]
        spans = {(memory(v.buffer), byte_range(v), writes) for v, writes in uses if v.buffer}
        needed = {
            other
            for place, own, writes in spans
            for other, theirs, wrote in earlier[place]
            if (writes or wrote) and own.start < theirs.stop and theirs.start < own.stop
        }
        if any(view.buffer and view.buffer.storage is not None for view in step.writes()):
            needed |= checks
        direct, bits = [], 0
        for other in sorted(needed, reverse=True):
            if not bits >> other & 1:
                direct.append(other)
                bits |= ancestors[other] | 1 << other
        ancestors.append(bits)
        checks |= {position} if getattr(step, "fault", None) else set()
        for place, span, writes in spans:
            earlier[place].append((position, span, writes))
        yield direct, bits


def schedule(sizes: list[Size], waits: list[list[int]], threads: int) -> list[Part]:
    """Return the parts in the order in which they start. The last is empty, and waits for all."""
    followers, missing = defaultdict(list), list(map(len, waits))
    for step, others in enumerate(waits):
        for other in others:
            followers[other].append(step)
    ahead = [0] * len(sizes)  # the work on the longest way from a step to the end
    for step in reversed(range(len(sizes))):
        ahead[step] = sizes[step].work + max((ahead[one] for one in followers[step]), default=0)

    parts: list[Part] = []
    places: dict[int, list[int]] = defaultdict(list)  # of each step's parts
    ends: list[int] = []  # of each part
    free = [0] * threads
    ready = [step for step, count in enumerate(missing) if not count]

    def start(step: int, thread: int) -> int:
        needed = [place for other in waits[step] for place in places[other]]
        handover = min(HANDOVER, sizes[step].work) * any(parts[n].thread != thread for n in needed)
        return max([free[thread], *(ends[n] for n in needed)]) + handover

    while ready:
        candidates = sorted(ready, key=lambda step: -ahead[step])[:CANDIDATES]
        starts = {(step, t): start(step, t) for step in candidates for t in range(threads)}
        step, first = min(starts, key=starts.__getitem__)
        ready.remove(step)
        tasks, grain, work = sizes[step]
        halfway, team = starts[step, first] + work // 2, [first]
        for thread in set(range(threads)) - {first} if work >= LEAST_TO_DIVIDE else ():
            rivals = (starts[other, thread] for other in candidates if other != step)
            is_idle = starts[step, thread] < halfway <= min(rivals, default=halfway)
            team += [thread] * (is_idle or work >= ALWAYS_DIVIDED)
        grains = -(-tasks // grain)
        team = sorted(team[:grains])
        needed = tuple(place for other in waits[step] for place in places[other])
        for index, thread in enumerate(team):
            begin, end = (min(grains * n // len(team) * grain, tasks) for n in (index, index + 1))
            free[thread] = starts[step, thread] + work * (end - begin) // tasks
            places[step].append(len(parts))
            parts.append(Part(step, begin, end, thread, needed))
            ends.append(free[thread])
        for follower in followers[step]:
            missing[follower] -= 1
            ready += [follower] * (not missing[follower])
    last = tuple(place for step in places if not followers[step] for place in places[step])
    return [*parts, Part(0, 0, 0, 0, last)]
