"""Feeds batches from a replay buffer to an update, and the update's errors back to the buffer."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import (
    LazyTensorStorage,
    RandomSampler,
    ReplayBuffer,
    SliceSampler,
    TensorDictReplayBuffer,
    TensorStorage,
)
from torchrl.data import PrioritizedSampler as AnyPrioritizedSampler

from modularl_td3 import devices
from modularl_td3.capture import Captured
from modularl_td3.columns import Columns, Key, flat
from modularl_td3.errors import InputError
from modularl_td3.internals.torchrl import (
    alters_samples,
    buffer_lock,
    sampler_generator,
    stored_rows,
)
from modularl_td3.replay.gather import Gather
from modularl_td3.replay.layout import Layout
from modularl_td3.replay.prioritized import PrioritizedSampler
from modularl_td3.replay.ring import RecentMemory, RingBuffer
from modularl_td3.replay.success import SuccessMemory

# Takes a batch, which `layout.build(columns)` makes a TensorDict. Returns its squared TD errors,
# with the rows first, or None to leave the priorities as they are.
Update = Callable[[Columns, Layout], Tensor | None]

# Exact types: a subclass may sample in its own way.
PLAIN_BUFFERS = (ReplayBuffer, TensorDictReplayBuffer, RingBuffer, RecentMemory, SuccessMemory)
PLAIN_STORAGES = (TensorStorage, LazyTensorStorage)
PLAIN_SAMPLERS = (RandomSampler, PrioritizedSampler)
BULK_BYTES = 2**20  # of batches gathered at once; more would leave the CPU's cache before use
BULK_IMAGE_BYTES = 2**22


class Feeder:
    """Takes the quickest way that gives the same batches as `buffer.sample(batch_size)`.

    Batches keep their shape. A row with several errors, for its steps or agents, gets the largest
    |δ| as its priority. Importance weights are under `weight_key`, shaped as the batch.
    """

    def __init__(self, *, compile: bool) -> None:
        self._compile = compile
        self._captured: tuple[tuple, Captured, Captured] | None = None
        self._gathers: WeakKeyDictionary[ReplayBuffer, Gather] = WeakKeyDictionary()

    def __reduce__(self) -> tuple:
        """A copy serves other buffers, so it starts without graphs."""
        return partial(Feeder, compile=self._compile), ()

    def run(
        self,
        buffer: ReplayBuffer,
        update: Update,
        *,
        times: int,
        batch_size: int,
        weight_key: Key,
        part_slices: bool = True,
    ) -> None:
        if not len(buffer):
            raise InputError("The replay buffer is empty. Extend it before learning from it.")
        if buffer.batch_size not in (None, batch_size):
            warnings.warn(
                f"The buffer's batch_size is {buffer.batch_size}, but the learner draws its own "
                f"batch_size of {batch_size}. Make them agree.",
                stacklevel=3,
            )
        if isinstance(buffer, RingBuffer) and buffer.length:  # batch_size counts steps
            batch_size = max(1, batch_size // buffer.length)
        rows = plain_rows(buffer)
        if is_rowwise(buffer):
            _in_bulk(buffer, update, batch_size, times)
            return
        if not rows:
            for _ in range(times):
                _through_the_buffer(buffer, update, batch_size, weight_key, part_slices)
            return
        stored = Layout.of(stored_rows(buffer.storage))
        layout = Layout((batch_size, *stored.batch_size[1:]), stored.groups, stored.names)
        if type(buffer.sampler) is RandomSampler:
            if devices.is_accelerator(next(iter(rows.values())).device):
                for batch in self._gather(buffer, rows, batch_size).batches(buffer, times):
                    update(batch, layout)
            else:
                _uniformly(buffer, rows, layout, update, times)
            return
        draw, write = self._priority_steps(buffer.sampler, batch_size)
        with draw.repeating(), write.repeating():
            for _ in range(times):
                drawn = draw()
                batch = {key: row.index_select(0, drawn["index"]) for key, row in rows.items()}
                if "weights" in drawn:
                    batch[weight_key] = _spread(drawn["weights"], layout.batch_size)
                if (squared_error := update(batch, layout)) is not None:
                    write(drawn["index"], squared_error)

    def _gather(self, buffer: ReplayBuffer, rows: Columns, size: int) -> Gather:
        if buffer not in self._gathers or not self._gathers[buffer].serves(rows, size):
            self._gathers[buffer] = Gather(rows, size, compile=self._compile)
        return self._gathers[buffer]

    def _priority_steps(self, sampler: PrioritizedSampler, size: int) -> tuple[Captured, Captured]:
        generator = sampler_generator(sampler)

        def draw() -> dict[str, Tensor]:
            index, weights = sampler.draw(size, generator)
            return {"index": index} if weights is None else {"index": index, "weights": weights}

        def write(index: Tensor, squared_error: Tensor) -> None:
            sampler.write(index, _priorities(squared_error, size))

        key = (sampler, sampler.device, generator, size)
        if self._captured is None or self._captured[0] != key:
            self._captured = (
                key,
                Captured(draw, name="prioritised draw", enabled=self._compile),
                Captured(write, name="priority update", enabled=self._compile),
            )
        return self._captured[1:]


def plain_rows(buffer: ReplayBuffer) -> Columns:
    """Return the stored tensors if a batch is nothing but a selection of their rows, else {}."""
    is_plain = (
        type(buffer) in PLAIN_BUFFERS
        and type(buffer.storage) in PLAIN_STORAGES
        and type(buffer.sampler) in PLAIN_SAMPLERS
        and buffer.storage.ndim == 1
        and type(stored_rows(buffer.storage)) is TensorDict
        and not alters_samples(buffer)
    )
    return flat(stored_rows(buffer.storage)) if is_plain else {}


def is_rowwise(buffer: ReplayBuffer) -> bool:
    """Whether several batches can be drawn and transformed as one."""
    is_uniform = type(buffer.sampler) is RandomSampler
    return type(buffer) is RingBuffer and buffer.is_rowwise and is_uniform


def _in_bulk(buffer: ReplayBuffer, update: Update, size: int, times: int) -> None:
    at_once = 1  # until the size of a batch is known
    while times:
        bulk = buffer.sample(size * (count := min(at_once, times)))
        columns, layout = flat(bulk), Layout.of(bulk)
        layout = layout._replace(batch_size=(size, *layout.batch_size[1:]))
        for batch in zip(*(column.split(size) for column in columns.values()), strict=True):
            update(dict(zip(columns, batch, strict=True)), layout)
        times, at_once = times - count, max(1, BULK_IMAGE_BYTES * count // bulk.bytes())


def _uniformly(
    buffer: ReplayBuffer, rows: Columns, layout: Layout, update: Update, times: int
) -> None:
    size = layout.batch_size[0]
    batch_bytes = size * sum(column.nbytes // len(column) for column in rows.values())
    at_once = max(1, BULK_BYTES // batch_bytes)
    for done in range(0, times, at_once):
        with buffer_lock(buffer):
            index, _ = buffer.sampler.sample(buffer.storage, size * min(at_once, times - done))
            bulk = [row.index_select(0, index.to(row.device)).split(size) for row in rows.values()]
        for batch in zip(*bulk, strict=True):
            update(dict(zip(rows, batch, strict=True)), layout)


def _through_the_buffer(
    buffer: ReplayBuffer, update: Update, size: int, weight_key: Key, part_slices: bool
) -> None:
    batch, info = buffer.sample(size, return_info=True)
    if not isinstance(batch, TensorDictBase) or not batch.ndim:
        raise InputError(
            f"The buffer gave a {type(batch).__name__} of shape {getattr(batch, 'shape', None)}, "
            "but the learner needs a TensorDict with a batch_size. Extend the buffer with those."
        )
    if part_slices:
        batch = _as_slices(batch, buffer.sampler)
    columns = flat(batch)
    if "priority_weight" in info:
        columns[weight_key] = _spread(info["priority_weight"], batch.batch_size)
    squared_error = update(columns, Layout.of(batch))
    if squared_error is not None and isinstance(buffer.sampler, AnyPrioritizedSampler):
        index = info["index"]  # a tuple from a slice sampler, or a storage of more dimensions
        count = len(index[0] if isinstance(index, tuple) else index)
        buffer.update_priority(index, _priorities(squared_error, count))


def _as_slices(batch: TensorDictBase, sampler: Any) -> TensorDictBase:
    """By default `SliceSampler` lays its slices end to end."""
    are_even = isinstance(sampler, SliceSampler) and sampler.strict_length and not any(sampler.span)
    if batch.ndim > 1 or not are_even:
        return batch
    shape = (-1, sampler.slice_len) if sampler.slice_len else (sampler.num_slices, -1)
    return batch.reshape(shape).refine_names(None, "time")


def _spread(weights: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Turn a weight for each drawn row into one for each step."""
    if len(shape) == 1:
        return weights
    return weights.reshape(shape[0], -1, *[1] * (len(shape) - 2)).expand(shape)


def _priorities(squared_error: Tensor, rows: int) -> Tensor:
    if squared_error.shape != (rows,):
        squared_error = squared_error.reshape(rows, -1).amax(-1)
    return squared_error.sqrt()
