"""A run's replay: a list of transforms that feeds its buffers."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase

from modularl_td3.columns import STEPS, Columns, flat
from modularl_td3.console import console
from modularl_td3.errors import InputError
from modularl_td3.memory import require_memory
from modularl_td3.replay.frames import Cameras, Frames
from modularl_td3.replay.hindsight import Hindsight
from modularl_td3.replay.nstep import NStep
from modularl_td3.replay.prioritized import PrioritizedSampler
from modularl_td3.replay.ring import RecentMemory, RingBuffer, row_bytes
from modularl_td3.replay.schedule import UpdateSchedule
from modularl_td3.replay.sequences import Sequences
from modularl_td3.replay.steps import columns_of, time_major
from modularl_td3.replay.success import SUCCESS, SuccessMemory, positive_reward
from modularl_td3.replay.time_outs import DropTimeOuts
from modularl_td3.settings.import_names import named_function
from modularl_td3.settings.replay import ReplaySettings

# From an [env, time] batch to another. It may also have `out_keys`, the entries that it adds;
# `flush()`, which returns the steps that it holds back, and `cut()`, which is called after that;
# and `state_dict()` with `load_state_dict()`.
Transform = Callable[[TensorDictBase], TensorDictBase]

STEPS_AT_ONCE = 1024  # with cameras, so that no frame is overwritten before its rows are stored


class Scheduled(NamedTuple):
    buffer: RingBuffer
    schedule: UpdateSchedule
    least: int  # rows that it needs before it is learned from


class Replay:
    """The main buffer, the optional recent and success buffers, and the transforms before them.

    Args:
        example: one transition, with the entries to store.
        capacity: in steps. The main buffer has room for the copies of `hindsight` on top.
        sequences: stores overlapping sequences in place of single transitions.
        arrange: from the transforms that the settings ask for to those that are used.

    >>> from tensordict import TensorDict
    >>> example = TensorDict(next={"reward": torch.zeros(1)})
    >>> replay = Replay(ReplaySettings(updates_per_step=0.5), example, capacity=99, batch_size=8)
    >>> replay.store(example.expand(2, 10))
    >>> [(len(buffer), updates) for buffer, updates in replay.due(0, 20)]
    [(20, 10)]
    """

    def __init__(
        self,
        settings: ReplaySettings,
        example: TensorDictBase,
        *,
        capacity: int,
        batch_size: int,
        gamma: float = 0.99,
        device: torch.device | str = "cpu",
        hindsight: Hindsight | None = None,
        cameras: Cameras | None = None,
        sequences: bool = False,
        arrange: Callable[[list[Transform]], Sequence[Transform]] = list,
    ) -> None:
        whole = flat(example)
        row = cameras.numbered(whole) if cameras else whole
        length = settings.sequence_length if sequences else 0
        self.buffers = _buffers(settings, capacity, batch_size, length, row, whole, device)
        self.main = self.buffers["main"].buffer
        self.success: Any = self.buffers["success"].buffer if "success" in self.buffers else None
        self._frames = self._reserve(settings, capacity, cameras, whole, hindsight)

        before: list[Transform] = [DropTimeOuts()] if settings.drop_time_outs else []
        before += [self.success.mark] if self.success is not None else []
        after: list[Transform] = [self._frames] if self._frames else []
        after += [Relabel(hindsight, self._add_copies)] if hindsight else []
        if settings.n_steps > 1:
            after.append(NStep(settings.n_steps, gamma, reward_keys=summed_keys(settings)))
        after += [Sequences(length, settings.n_steps)] if sequences else []
        # Dropping the other entries early spares the later transforms their work.
        self.transforms = list(arrange([*before, *[self._select] * bool(after), *after]))

        added = [key for one in self.transforms for key in getattr(one, "out_keys", ())]
        added += [STEPS] * (settings.n_steps > 1)
        self._selected, self._stored = [*whole, *added, SUCCESS], [*row, *added]

    def store(self, batch: TensorDictBase) -> None:
        """Take the next [env, time] batch."""
        parts = batch.split(max(1, STEPS_AT_ONCE // len(batch)), 1) if self._frames else [batch]
        for part in parts:
            self._pass_on(part.copy() if self.transforms else part, self.transforms)

    def due(self, start_step: int, end_step: int) -> list[tuple[RingBuffer, int]]:
        """Return the buffers that earned updates over these steps, each with their number."""
        return [
            (buffer, updates)
            for buffer, schedule, least in self.buffers.values()
            if (updates := schedule.due(start_step, end_step)) and len(buffer) >= least
        ]

    def cut(self, num_envs: int) -> None:
        """End all episodes as truncated. Call it when the envs were reset from outside."""
        for place, transform in enumerate(self.transforms, start=1):
            if hasattr(transform, "flush") and (held := transform.flush()) is not None:
                self._pass_on(held, self.transforms[place:])
        for buffer, *_ in self.buffers.values():
            buffer.cut(num_envs)
        for transform in self.transforms:
            if hasattr(transform, "cut"):
                transform.cut()

    def state_dict(self) -> dict[str, Any]:
        """Return nested dicts of tensors and primitives. Rows share memory with the buffers."""
        return {
            kind: {name: part.state_dict() for name, part in parts.items()}
            for kind, parts in self._parts().items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for kind, parts in self._parts().items():
            if state[kind].keys() != parts.keys():
                raise InputError(
                    f"The saved replay has the {kind} {list(state[kind])}, but this one has "
                    f"{list(parts)}. Build it as it was saved."
                )
            for name, part in parts.items():
                part.load_state_dict(state[kind][name])

    def _parts(self) -> dict[str, dict[str, Any]]:
        transforms, seen = {}, Counter[str]()
        for one in self.transforms:
            if hasattr(one, "state_dict"):
                seen[name := type(one).__name__] += 1
                transforms[name if seen[name] == 1 else f"{name} {seen[name]}"] = one
        buffers = {name: one.buffer for name, one in self.buffers.items()}
        return {"buffers": buffers, "transforms": transforms}

    def _select(self, steps: TensorDictBase) -> TensorDictBase:
        return steps.select(*self._selected, strict=False)

    def _pass_on(self, batch: TensorDictBase, transforms: list[Transform]) -> None:
        for transform in transforms:
            if 0 in batch.batch_size:
                return
            batch = transform(batch)
        steps = columns_of(batch, self._stored)
        rows = time_major(steps)
        for buffer, *_ in self.buffers.values():
            if buffer is not self.success:
                buffer.append(rows)
        if self.success is not None:  # a success may stay for the whole run, with its own frames
            steps = self._frames.with_images(steps) if self._frames else steps
            self.success.record(steps | columns_of(batch, [SUCCESS]))

    def _add_copies(self, rows: Columns) -> None:
        if missing := [key for key in self._stored if rows and key not in rows]:
            raise InputError(f"Hindsight's copies lack {missing[0]!r}. Add it before the usual.")
        self.main.append(rows and {key: rows[key] for key in self._stored})

    def _reserve(
        self,
        settings: ReplaySettings,
        capacity: int,
        cameras: Cameras | None,
        whole: Columns,
        hindsight: Hindsight | None,
    ) -> Frames | None:
        """Check that everything fits together, and reserve the cameras' frames."""
        buffers, device = [one.buffer for one in self.buffers.values()], self.main.storage.device
        size = sum(one.storage.max_size * row_bytes(one.like) for one in buffers)
        rows = sum(one.storage.max_size for one in buffers)
        what = f"A replay buffer of {rows:,} rows of {row_bytes(self.main.like):,} bytes"
        if cameras is None:
            require_memory(size, device, what=what)
            return None
        # How far back a row's oldest frame may lie. A copy waits for its episode's end, and so do
        # those that will overwrite it.
        waits = settings.n_steps + cameras.depth(whole) + 2 * self.main.length
        waits += 2 * hindsight.longest if hindsight else 0
        recent = self.buffers["recent"].buffer.storage.max_size if "recent" in self.buffers else 0
        steps = max(capacity, recent) + waits * cameras.num_envs
        steps += 3 * max(STEPS_AT_ONCE, cameras.num_envs)
        what += f", and the frames of {steps:,} steps,"
        require_memory(size + cameras.bytes(whole, steps), device, what=what)
        frames = Frames(cameras.cameras, whole, steps, device)
        for buffer in buffers:
            if buffer is not self.success:
                buffer.append_rowwise(frames.restore)
            if cameras.augment:
                buffer.append_rowwise(cameras.augment)
        return frames


class Relabel:
    """Hands the steps on as they are, and `hindsight`'s copies of them to `store`."""

    def __init__(self, hindsight: Hindsight, store: Callable[[Columns], None]) -> None:
        self._hindsight, self._store = hindsight, store
        self.state_dict, self.load_state_dict = hindsight.state_dict, hindsight.load_state_dict

    def __call__(self, steps: TensorDictBase) -> TensorDictBase:
        self._store(self._hindsight.push(columns_of(steps)))
        return steps

    def cut(self) -> None:
        self._store(self._hindsight.drain())


def summed_keys(settings: ReplaySettings) -> list[Any]:
    """The entries under "next" that an n-step row has the discounted sums of."""
    return ["reward", *(("info", name) for name in settings.info_keys or ())]


def _buffers(
    settings: ReplaySettings,
    capacity: int,
    batch_size: int,
    length: int,
    row: Columns,
    whole: Columns,
    device: torch.device | str,
) -> dict[str, Scheduled]:
    """`length` is that of a sequence, or 0."""

    def schedule(per_step: float | None) -> UpdateSchedule:
        return UpdateSchedule((per_step or 0) * settings.update_every, settings.update_every)

    rows, batch = math.ceil(capacity / max(1, length // 2)), batch_size // max(1, length)
    options: dict[str, Any] = {"device": device, "like": row, "length": length}
    with_copies = rows * (1 + settings.hindsight)
    main = RingBuffer(with_copies, sampler=_sampler(settings, with_copies), **options)
    buffers = {"main": Scheduled(main, schedule(settings.updates_per_step), 1)}
    if rate := settings.recent_updates_per_step:
        if (size := round(settings.recent_share * rows)) < batch:
            console.print(f"The recent buffer gets {batch:,} rows, as {size:,} hold no batch.")
        recent = RecentMemory(max(size, batch), **options)
        buffers["recent"] = Scheduled(recent, schedule(rate), batch)
    if rate := settings.success_updates_per_step:
        if settings.success_size < batch:
            raise InputError(
                f"success_size is {settings.success_size:,}, so that buffer would never hold a "
                f"batch of {batch:,}. Raise it, or lower batch_size."
            )
        predicate = named_function("success_predicate", settings.success_predicate)
        success = SuccessMemory(
            settings.success_size,
            window=settings.success_window,
            predicate=predicate or positive_reward,
            device=device,
            like=whole,
        )
        buffers["success"] = Scheduled(success, schedule(rate), batch)
    return buffers


def _sampler(settings: ReplaySettings, rows: int) -> PrioritizedSampler | None:
    if settings.replay == "uniform":
        return None
    assert settings.priority_alpha is not None
    if settings.replay == "lap":
        return PrioritizedSampler.lap(rows, alpha=settings.priority_alpha)
    return PrioritizedSampler(
        rows,
        alpha=settings.priority_alpha,
        beta=settings.priority_beta,
        anneal_batches=settings.priority_anneal_updates or None,
    )
