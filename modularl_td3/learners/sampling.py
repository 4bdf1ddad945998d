"""Feeds batches from a replay buffer to an update, and the update's errors back to the buffer."""

import warnings
from collections.abc import Callable

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import LazyTensorStorage, RandomSampler, ReplayBuffer, TensorStorage
from torchrl.data import PrioritizedSampler as AnyPrioritizedSampler

from modularl_td3.capture import Captured
from modularl_td3.columns import Columns, Key, flat
from modularl_td3.errors import InputError
from modularl_td3.replay.prioritized import PrioritizedSampler

Update = Callable[[Columns], Tensor]  # returns each row's squared TD error

BULK_BYTES = 2**20  # of batches gathered at once; more would leave the CPU's cache before use


class Feeder:
    """Takes the quickest way that gives the same batches as `buffer.sample(batch_size)`."""

    def __init__(self, *, compile: bool) -> None:
        self._compile = compile
        self._captured: tuple[tuple, Captured, Captured] | None = None

    def run(
        self, buffer: ReplayBuffer, update: Update, *, times: int, batch_size: int, weight_key: Key
    ) -> None:
        if not len(buffer):
            raise InputError("The replay buffer is empty. Extend it before learning from it.")
        if buffer.batch_size not in (None, batch_size):
            warnings.warn(
                f"The buffer's batch_size is {buffer.batch_size}, but the learner draws its own "
                f"batch_size of {batch_size}. Make them agree.",
                stacklevel=3,
            )
        rows = _plain_rows(buffer)
        if rows and type(buffer.sampler) is RandomSampler:
            _uniformly(buffer, rows, update, times, batch_size)
        elif rows and type(buffer.sampler) is PrioritizedSampler:
            draw, write = self._priority_steps(buffer.sampler, batch_size)
            with draw.repeating(), write.repeating():
                for _ in range(times):
                    drawn = draw()
                    batch = {key: row.index_select(0, drawn["index"]) for key, row in rows.items()}
                    if "weights" in drawn:
                        batch[weight_key] = drawn["weights"]
                    write(drawn["index"], update(batch))
        else:
            for _ in range(times):
                _through_the_buffer(buffer, update, batch_size, weight_key)

    def _priority_steps(self, sampler: PrioritizedSampler, size: int) -> tuple[Captured, Captured]:
        def draw() -> dict[str, Tensor]:
            index, weights = sampler.draw(size, sampler._rng)
            return {"index": index} if weights is None else {"index": index, "weights": weights}

        def write(index: Tensor, squared_error: Tensor) -> None:
            sampler.write(index, squared_error.sqrt())

        key = (sampler, sampler.device, sampler._rng, size)
        if self._captured is None or self._captured[0] != key:
            self._captured = (
                key,
                Captured(draw, name="prioritised draw", enabled=self._compile),
                Captured(write, name="priority update", enabled=self._compile),
            )
        return self._captured[1:]


def _plain_rows(buffer: ReplayBuffer) -> Columns:
    """Return the stored tensors if a batch is nothing but a selection of their rows."""
    storage = buffer.storage
    is_plain = (
        type(storage) in (TensorStorage, LazyTensorStorage)
        and isinstance(storage._storage, TensorDictBase)
        and storage._storage.ndim == 1
        and not (buffer.transform or buffer._sample_unit or buffer._prefetch)
        and buffer._collate_fn.__name__ == "_collate_id"
    )
    return flat(storage._storage) if is_plain else {}


def _uniformly(buffer: ReplayBuffer, rows: Columns, update: Update, times: int, size: int) -> None:
    batch_bytes = size * sum(column.nbytes // len(column) for column in rows.values())
    at_once = max(1, BULK_BYTES // batch_bytes)
    for done in range(0, times, at_once):
        with buffer._replay_lock:
            index, _ = buffer.sampler.sample(buffer.storage, size * min(at_once, times - done))
            bulk = [row.index_select(0, index.to(row.device)).split(size) for row in rows.values()]
        for batch in zip(*bulk, strict=True):
            update(dict(zip(rows, batch, strict=True)))


def _through_the_buffer(buffer: ReplayBuffer, update: Update, size: int, weight_key: Key) -> None:
    batch, about = buffer.sample(size, return_info=True)
    if not isinstance(batch, TensorDictBase) or batch.ndim != 1:
        raise InputError(
            f"The buffer gave a {type(batch).__name__} of shape {getattr(batch, 'shape', None)}, "
            "but the learner needs a flat TensorDict. Extend the buffer with batch.reshape(-1)."
        )
    columns = flat(batch)
    if "priority_weight" in about:
        columns[weight_key] = about["priority_weight"]
    squared_error = update(columns)
    if isinstance(buffer.sampler, AnyPrioritizedSampler):
        buffer.update_priority(about["index"], squared_error.sqrt())
