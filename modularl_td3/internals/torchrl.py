"""The private names of TorchRL and TensorDict that we rely on. None is touched before its use."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data.replay_buffers import ReplayBuffer, Sampler, Storage

CACHES = {"_cache"}  # what losses and envs work out from their other attributes
ENTRIES = ("_tensordict",)  # the dict of a TensorDict's entries


def unchecked_tensordict(
    entries: dict[str, Any], shape: torch.Size, device: torch.device, names: list[str | None]
) -> TensorDict:
    """Wrap tensors and TensorDicts that are known to fit, without the constructor's checks."""
    return TensorDict._new_unsafe(entries, shape, device, names=names, nested=False)


def buffer_lock(buffer: ReplayBuffer) -> AbstractContextManager:
    """What `buffer.sample` and `buffer.extend` hold while they work."""
    return buffer._replay_lock


def sampler_generator(sampler: Sampler) -> torch.Generator | None:
    """What the buffer's `generator` argument or `set_rng` gave."""
    return sampler._rng


def stored_rows(storage: Storage) -> Any:
    """All of a tensor storage's memory. `storage[:]` has only the rows filled so far."""
    return storage._storage


def alters_samples(buffer: ReplayBuffer) -> bool:
    """Whether anything comes between the rows that the sampler picks and the batch."""
    collates = getattr(buffer._collate_fn, "__name__", None) != "_collate_id"
    return bool(buffer.transform or buffer._sample_unit or buffer._prefetch or collates)


def adopt_rows(storage: Storage, rows: TensorDictBase) -> None:
    """Give a lazy storage its memory. It would log a line, and only allocate on a write."""
    storage._storage, storage.initialized = rows, True


def write_cursor(buffer: ReplayBuffer) -> int:
    """The slot that a round-robin writer fills next."""
    return buffer.writer._cursor


def count_writes(buffer: ReplayBuffer, count: int) -> None:
    """Do the bookkeeping of `extend`, for rows that were copied straight to the cursor."""
    storage, writer = buffer.storage, buffer.writer
    writer._cursor = (writer._cursor + count) % storage.max_size
    writer._write_count += count
    storage._len = min(storage._len + count, storage.max_size)
    storage._bump_mutation_revision()  # slice samplers cache the episodes' bounds by it


def wake_samplers(buffer: ReplayBuffer) -> None:
    """Let `sample(wait=True)` look again. Call it after releasing the lock."""
    buffer._notify_replay_state_change()
