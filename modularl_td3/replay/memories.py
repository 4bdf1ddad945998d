"""Everything a training loop remembers, behind one object."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data.replay_buffers import Sampler, TensorDictReplayBuffer

from modularl_td3 import checks
from modularl_td3.columns import Columns, flat
from modularl_td3.errors import InputError
from modularl_td3.replay.layout import Layout
from modularl_td3.replay.nstep import NStep
from modularl_td3.replay.refusals import checked_rows, require_room
from modularl_td3.replay.ring import RecentMemory, RingBuffer, row_bytes
from modularl_td3.replay.schedule import UpdateSchedule
from modularl_td3.replay.steps import DONE, REWARD, TERMINATED, columns_of, entry, time_major
from modularl_td3.replay.success import (
    DEFAULT_WINDOW,
    SUCCESS,
    Predicate,
    SuccessMemory,
    positive_reward,
)


@dataclass(frozen=True)
class Recent:
    """Asks `Memories` for a recent memory of `share` times its capacity."""

    schedule: UpdateSchedule
    share: float

    def size(self, capacity: int, batch_size: int) -> int:
        """Return the number of rows: at least a batch, or the memory would never be used."""
        if not 0 < self.share <= 1:
            raise InputError(f"The recent share is {self.share!r}, but must be in (0, 1].")
        size = round(self.share * capacity)
        if size < batch_size:
            warnings.warn(
                f"A recent memory of {self.share:g} × {capacity:,} rows cannot hold a batch, "
                f"so it gets {batch_size:,} rows.",
                stacklevel=3,
            )
        return max(size, batch_size)


@dataclass(frozen=True)
class Success:
    """Asks `Memories` for a success memory."""

    schedule: UpdateSchedule
    capacity: int = 10_000
    window: int = DEFAULT_WINDOW
    predicate: Predicate = positive_reward

    def size(self, batch_size: int) -> int:
        checks.count("The success memory's capacity", self.capacity, least=1)
        if self.capacity < batch_size:
            raise InputError(
                f"The success memory's capacity is {self.capacity:,}, so it would never hold a "
                f"batch of {batch_size:,}. Raise its capacity or lower batch_size."
            )
        return self.capacity


class Memories:
    """The main buffer, the optional recent and success memories, and their schedules.

    `example` is one unbatched transition with exactly the keys to store. With `n_steps` above 1,
    every memory holds n-step rows, which also have "steps_to_next_obs".

    >>> from tensordict import TensorDict
    >>> flag = torch.zeros(1, dtype=torch.bool)
    >>> example = TensorDict(next={"reward": torch.zeros(1), "done": flag, "terminated": flag})
    >>> memories = Memories(
    ...     example, capacity=1000, batch_size=8, schedule=UpdateSchedule(0.5), gamma=0.99
    ... )
    >>> memories.store(example.expand(2, 10))
    >>> [(len(buffer), updates) for buffer, updates in memories.due(0, 20)]
    [(20, 10)]
    """

    def __init__(
        self,
        example: TensorDictBase,
        *,
        capacity: int,
        batch_size: int,
        schedule: UpdateSchedule,
        gamma: float,
        device: torch.device | str = "cpu",
        n_steps: int = 1,
        sampler: Sampler | None = None,
        recent: Recent | None = None,
        success: Success | None = None,
    ) -> None:
        checks.count("buffer_size", capacity, least=1)
        checks.count("batch_size", batch_size, least=1)
        if example.batch_size:
            raise InputError(
                f"The example has batch_size {list(example.batch_size)}. Pass a single transition."
            )
        for key in (REWARD, DONE, TERMINATED):
            entry(example, key)
        self._example: Columns = flat(example)
        self._groups = Layout.of(example).groups
        self._nstep = NStep(n_steps, gamma)

        self.main = RingBuffer(capacity, device=device, sampler=sampler)
        self.recent: RecentMemory | None = None
        self.success: SuccessMemory | None = None
        # By name: the buffer, its schedule, and the rows it needs before it is learned from.
        self._plan: dict[str, tuple[RingBuffer, UpdateSchedule, int]] = {
            "main": (self.main, schedule, 1)
        }
        if recent is not None:
            self.recent = RecentMemory(recent.size(capacity, batch_size), device=device)
            self._plan["recent"] = (self.recent, recent.schedule, batch_size)
        if success is not None:
            self.success = SuccessMemory(
                success.size(batch_size),
                window=success.window,
                predicate=success.predicate,
                device=device,
            )
            self._plan["success"] = (self.success, success.schedule, batch_size)
        self._allocate()

    def store(self, batch: TensorDictBase) -> None:
        """Take the collector's next [env, time] batch."""
        steps = columns_of(batch, self._example)
        if self.success is not None:
            steps[SUCCESS] = self.success.judge(batch).reshape(steps[DONE].shape[:2])
        self._fill(self._nstep.push(steps) if self._nstep.n_steps > 1 else steps)

    def due(self, start_step: int, end_step: int) -> list[tuple[TensorDictReplayBuffer, int]]:
        """Return the memories that earned updates over these steps, each with their number."""
        return [
            (buffer, updates)
            for buffer, schedule, least in self._plan.values()
            if (updates := schedule.due(start_step, end_step)) and len(buffer) >= least
        ]

    def cut(self, num_envs: int) -> None:
        """End all episodes as truncated. Call it when the envs were reset from outside."""
        if waiting := self._nstep.drain():
            self._fill(waiting)
        else:  # the episodes' last steps are stored already
            for buffer in filter(None, (self.main, self.recent)):
                buffer.truncate_newest(num_envs)
        if self.success is not None:
            self.success.cut()

    def prefill(
        self, transitions: TensorDictBase, *, bounds: tuple[Any, Any] | None = None
    ) -> None:
        """Check one-step transitions, in any order, and put them into the main memory.

        `bounds` is the (low, high) that their actions must lie within.
        """
        rows = checked_rows(transitions, self._example, bounds)
        count, capacity = len(rows[DONE]), self.main.storage.max_size
        if count > capacity:
            raise InputError(
                f"There are {count:,} transitions, but the buffer holds {capacity:,}. "
                "Raise buffer_size or pass fewer."
            )
        for key, one in self._nstep.lengths_of_one(self._example).items():
            rows[key] = one.expand(count, *one.shape)  # kept only beside n-step rows
        self.main.append(rows)

    def state_dict(self) -> dict[str, Any]:
        """Return nested dicts of tensors and primitives. Rows share memory with the buffers."""
        buffers = {name: buffer.state_dict() for name, (buffer, *_) in self._plan.items()}
        return {"buffers": buffers, "nstep": self._nstep.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["buffers"].keys() != self._plan.keys():
            raise InputError(
                f"The saved memories are {list(state['buffers'])}, but these are "
                f"{list(self._plan)}. Build them with the saved settings."
            )
        for name, (buffer, *_) in self._plan.items():
            buffer.load_state_dict(state["buffers"][name])
        self._nstep.load_state_dict(state["nstep"])

    def _allocate(self) -> None:
        row = dict(self._example)
        if self._nstep.n_steps > 1:
            row |= self._nstep.lengths_of_one(row)
        buffers = [buffer for buffer, *_ in self._plan.values()]
        rows, size = sum(buffer.storage.max_size for buffer in buffers), row_bytes(row)
        what = f"Replay memory for {rows:,} transitions of {size:,} bytes"
        require_room(rows * size, self.main.storage.device, what=what)
        for buffer in buffers:
            buffer.allocate(row, self._groups)

    def _fill(self, steps: Columns) -> None:
        rows = time_major(steps)
        self.main.append(rows)
        if self.recent is not None:
            self.recent.append(rows)
        if self.success is not None:
            self.success.record(steps)
