"""All the replay buffers of a run, behind one object."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data.replay_buffers import Sampler, TensorDictReplayBuffer

from modularl_td3 import checks
from modularl_td3.columns import Columns, flat
from modularl_td3.errors import InputError
from modularl_td3.replay.frames import Camera, Frames, frame_bytes, numbered
from modularl_td3.replay.hindsight import Hindsight
from modularl_td3.replay.layout import Layout
from modularl_td3.replay.nstep import NStep
from modularl_td3.replay.refusals import checked_rows
from modularl_td3.replay.ring import RecentMemory, RingBuffer, row_bytes
from modularl_td3.replay.room import require_room
from modularl_td3.replay.schedule import UpdateSchedule
from modularl_td3.replay.steps import (
    DONE,
    REWARD,
    TERMINATED,
    columns_of,
    entry,
    extent,
    time_major,
)
from modularl_td3.replay.success import (
    DEFAULT_WINDOW,
    SUCCESS,
    Predicate,
    SuccessMemory,
    positive_reward,
)

STEPS_AT_ONCE = 1024  # with cameras, unless there are more envs


@dataclass(frozen=True)
class Recent:
    """Asks `Memories` for a recent buffer of `share` times its capacity."""

    schedule: UpdateSchedule
    share: float

    def size(self, capacity: int, batch_size: int) -> int:
        """Return the number of rows: at least a batch, or the buffer would never be used."""
        if not 0 < self.share <= 1:
            raise InputError(f"The recent share is {self.share!r}, but must be in (0, 1].")
        size = round(self.share * capacity)
        if size < batch_size:
            warnings.warn(
                f"A recent buffer of {self.share:g} × {capacity:,} rows cannot hold a batch, "
                f"so it gets {batch_size:,} rows.",
                stacklevel=3,
            )
        return max(size, batch_size)


@dataclass(frozen=True)
class Success:
    """Asks `Memories` for a success buffer, and for a warning if `patience` steps bring none."""

    schedule: UpdateSchedule
    capacity: int = 10_000
    window: int = DEFAULT_WINDOW
    predicate: Predicate = positive_reward
    patience: int = 20_000

    def size(self, batch_size: int) -> int:
        checks.count("The success buffer's capacity", self.capacity, least=1)
        if self.capacity < batch_size:
            raise InputError(
                f"The success buffer's capacity is {self.capacity:,}, so it would never hold a "
                f"batch of {batch_size:,}. Raise its capacity or lower batch_size."
            )
        return self.capacity


@dataclass(frozen=True)
class Cameras:
    """Asks `Memories` to keep each frame once, and to pass its samples through `augment`."""

    cameras: Sequence[Camera]
    num_envs: int  # the most that a batch will have
    augment: Callable[[TensorDictBase], TensorDictBase] | None = None


class Memories:
    """The main buffer, the optional recent and success buffers, and their schedules.

    `example` is one unbatched transition with exactly the keys to store. With `n_steps` above 1,
    every buffer holds n-step rows, which also have "steps_to_next_obs". The main one also gets the
    copies that `hindsight` makes, and has room for those on top of its `capacity`.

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
        hindsight: Hindsight | None = None,
        cameras: Cameras | None = None,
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

        self._hindsight = hindsight
        self._cameras = cameras.cameras if cameras else ()
        self._frames: Frames | None = None
        self._patience = success.patience if success else 0

        self.main = RingBuffer(main_rows(capacity, hindsight), device=device, sampler=sampler)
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
        self._allocate(capacity, cameras)

    def store(self, batch: TensorDictBase) -> None:
        """Take the collector's next [env, time] batch."""
        steps = columns_of(batch, self._example)
        if self.success is not None:
            steps[SUCCESS] = self.success.judge(batch).reshape(steps[DONE].shape[:2])
        if self._frames is None:
            self._take(steps)
        else:  # in parts, so that no frame is overwritten before its rows are stored
            num_envs, length = extent(steps)
            part = max(1, STEPS_AT_ONCE // num_envs)
            for start in range(0, length, part):
                some = {key: value[:, start : start + part] for key, value in steps.items()}
                self._take(self._frames.number_steps(some))
        if self.success is not None and self._patience > 0:
            self._patience -= batch.numel()
            if self._patience <= 0:
                self.success.warn_if_empty()

    def due(self, start_step: int, end_step: int) -> list[tuple[TensorDictReplayBuffer, int]]:
        """Return the buffers that earned updates over these steps, each with their number."""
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
        if self._hindsight is not None:
            self.main.append(self._hindsight.drain(self.main.storage.device))
        if self._frames is not None:
            self._frames.cut()

    def prefill(
        self, transitions: TensorDictBase, *, bounds: tuple[Any, Any] | None = None
    ) -> None:
        """Check one-step transitions, in any order, and put them into the main buffer.

        `bounds` is the (low, high) that their actions must lie within.
        """
        for camera in self._cameras:
            if camera.stack and camera.stack not in transitions:
                raise InputError(
                    f"The transitions have no {camera.stack!r}, the stack of frames that the "
                    "networks read. Give whole episodes as dataset, or set frame_stack to 1."
                )
        rows = checked_rows(transitions, self._example, bounds)
        count, capacity = len(rows[DONE]), self.main.storage.max_size
        if count > capacity:
            raise InputError(
                f"There are {count:,} transitions, but the buffer holds {capacity:,}. "
                "Raise buffer_size or pass fewer."
            )
        if self._frames is not None:
            rows = self._frames.number_rows(rows)
        for key, one in self._nstep.lengths_of_one(self._example).items():
            rows[key] = one.expand(count, *one.shape)  # kept only beside n-step rows
        self.main.append(rows)

    def state_dict(self) -> dict[str, Any]:
        """Return nested dicts of tensors and primitives. Rows share memory with the buffers."""
        buffers = {name: buffer.state_dict() for name, (buffer, *_) in self._plan.items()}
        return {"buffers": buffers} | {name: one.state_dict() for name, one in self._parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["buffers"].keys() != self._plan.keys():
            raise InputError(
                f"The saved replay buffers are {list(state['buffers'])}, but these are "
                f"{list(self._plan)}. Build them with the saved settings."
            )
        for name, (buffer, *_) in self._plan.items():
            buffer.load_state_dict(state["buffers"][name])
        for name, part in self._parts.items():
            part.load_state_dict(state[name])

    @property
    def _parts(self) -> dict[str, Any]:
        parts = {"nstep": self._nstep, "hindsight": self._hindsight, "frames": self._frames}
        return {name: part for name, part in parts.items() if part is not None}

    def _allocate(self, capacity: int, cameras: Cameras | None) -> None:
        whole, device = dict(self._example), self.main.storage.device
        if self._nstep.n_steps > 1:
            whole |= self._nstep.lengths_of_one(whole)
        row = numbered(cameras.cameras, whole) if cameras else whole
        # A success may stay for the whole run, so it keeps its own frames.
        plan = [(one, whole if one is self.success else row) for one, *_ in self._plan.values()]
        rows = sum(buffer.storage.max_size for buffer, _ in plan)
        size = sum(buffer.storage.max_size * row_bytes(like) for buffer, like in plan)
        what = f"A replay buffer of {rows:,} transitions of {row_bytes(row):,} bytes"
        if cameras is None:
            require_room(size, device, what=what)
        else:
            steps = self._steps_with_frames(capacity, cameras, row)
            size += frame_bytes(cameras.cameras, whole, steps)
            require_room(size, device, what=f"{what}, and the frames of {steps:,} steps,")
            self._frames = Frames(cameras.cameras, whole, steps, device)
        for buffer, like in plan:
            buffer.allocate(like, self._groups)
            if cameras and like is row:
                buffer.append_transform(self._frames)
            if cameras and cameras.augment:
                buffer.append_transform(cameras.augment)

    def _steps_with_frames(self, capacity: int, cameras: Cameras, row: Columns) -> int:
        """Return how many steps back a stored row's oldest frame may lie."""
        depth = max(len(row[camera.image]) for camera in cameras.cameras)
        # A copy waits for its episode's end, and so do those that will overwrite it.
        episodes = 2 * self._hindsight.longest if self._hindsight else 0
        waits = self._nstep.n_steps + depth + episodes
        rows = max(capacity, self.recent.storage.max_size if self.recent is not None else 0)
        return rows + waits * cameras.num_envs + 3 * max(STEPS_AT_ONCE, cameras.num_envs)

    def _take(self, steps: Columns) -> None:
        if self._hindsight is not None:  # first, since `cut` looks for real steps at the end
            self.main.append(self._hindsight.push(steps))
        self._fill(self._nstep.push(steps) if self._nstep.n_steps > 1 else steps)

    def _fill(self, steps: Columns) -> None:
        rows = time_major(steps)
        self.main.append(rows)
        if self.recent is not None:
            self.recent.append(rows)
        if self.success is not None:
            self.success.record(self._frames.with_images(steps) if self._frames else steps)


def main_rows(capacity: int, hindsight: Hindsight | None) -> int:
    return capacity * (1 + hindsight.goals if hindsight else 1)
