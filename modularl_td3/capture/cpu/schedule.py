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
LEAST_TO_DIVIDE, ALWAYS_DIVIDED = 1 << 19, 1 << 23
LEAST_STATE_TO_DIVIDE = 1 << 15  # so that each core updates the weights that it reads
HANDOVER = 1 << 19  # the longest delay when a step needs what another thread has written
CANDIDATES = 24  # of the steps that are ready, which bounds the time of the search


class Size(NamedTuple):
    tasks: int
    grain: int  # threads divide the tasks at multiples of this
    work: int
    lane: float | None = None  # see `lanes`
    writes_state: bool = False


class Part(NamedTuple):
    step: int
    begin: int
    end: int
    thread: int = 0
    waits: tuple[int, ...] = ()  # for the parts at these places


def writes_state(step: Step) -> bool:
    return any(view.buffer and view.buffer.storage is not None for view in step.writes())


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
        if writes_state(step):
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


def lanes(steps: list[Step], waits: list[list[int]]) -> list[float | None]:
    """Return where in a stack of weights each step works, from 0 to 1, if it is on one member.

    A member then stays with the thread that gets its part of a divided step on the whole stack.
    """
    found: list[float | None] = []
    for step, others in zip(steps, waits, strict=True):
        own = {
            span.start / view.buffer.nbytes
            for view in step.reads()
            if view.buffer and view.buffer.storage is not None and view.distinct > 1
            if 2 * len(span := byte_range(view)) <= view.buffer.nbytes
        }
        own = own or {lane for other in others if (lane := found[other]) is not None}
        found.append(own.pop() if len(own) == 1 else None)
    return found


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
        lane, work = sizes[step].lane, sizes[step].work
        detour = 0 if lane is None or int(lane * threads) == thread else work
        return max([free[thread], *(ends[n] for n in needed)]) + handover + detour

    while ready:
        candidates = sorted(ready, key=lambda step: -ahead[step])[:CANDIDATES]
        starts = {(step, t): start(step, t) for step in candidates for t in range(threads)}
        step, first = min(starts, key=starts.__getitem__)
        ready.remove(step)
        tasks, grain, work, lane, writes_state = sizes[step]
        is_shared = writes_state and lane is None and work >= LEAST_STATE_TO_DIVIDE
        halfway, team = starts[step, first] + work // 2, [first]
        for thread in set(range(threads)) - {first} if work >= LEAST_TO_DIVIDE or is_shared else ():
            rivals = (starts[other, thread] for other in candidates if other != step)
            is_idle = starts[step, thread] < halfway <= min(rivals, default=halfway)
            team += [thread] * (is_idle or is_shared or work >= ALWAYS_DIVIDED)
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
