"""A replay buffer that is cheap to write to, and cheap to save when half empty."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.utils.dlpack import to_dlpack
from torchrl.data.replay_buffers import (
    LazyTensorStorage,
    RandomSampler,
    RoundRobinWriter,
    Sampler,
    TensorDictReplayBuffer,
)

from modularl_td3 import checks, devices
from modularl_td3.columns import Columns, Key
from modularl_td3.errors import InputError
from modularl_td3.internals import torchrl as internals
from modularl_td3.memory import require_memory
from modularl_td3.replay.layout import Groups, Layout, load_groups, save_groups
from modularl_td3.replay.steps import DONE, TRUNCATED, columns_of, nest, time_major, unnest


class RingBuffer(TensorDictReplayBuffer):
    """A `TensorDictReplayBuffer` of flat rows, in which the newest overwrite the oldest.

    It keeps the keys and dtypes of its first batch, and adds no key of its own. Writing is a slice
    copy for each dtype, with no GPU synchronisation unless a batch has other dtypes.

    Args:
        like: a row that fixes the shapes and dtypes of its entries, in place of the first batch.
        length: above 0, each row is a sequence of so many steps.
    """

    def __init__(
        self,
        capacity: int,
        *,
        device: torch.device | str = "cpu",
        sampler: Sampler | None = None,
        batch_size: int | None = None,
        like: Columns | None = None,
        length: int = 0,
    ) -> None:
        checks.count("capacity", capacity, least=1)
        super().__init__(
            # `compilable` keeps the counters as plain ints, without inter-process locks.
            storage=LazyTensorStorage(capacity, device=device, compilable=True),
            writer=RoundRobinWriter(compilable=True),
            sampler=sampler,
            batch_size=batch_size,
        )
        self.length, self._time = length, (length,) if length else ()
        self.like = {
            key: one.expand((*self._time, *one.shape)) for key, one in (like or {}).items()
        }
        self._columns: Columns = {}
        self._groups: Groups = ()
        self._rowwise = 0

    def append_rowwise(self, transform: Callable[[TensorDictBase], TensorDictBase]) -> None:
        """Append a transform that treats each row alone, so that batches can be drawn together."""
        self.append_transform(transform)
        self._rowwise += 1

    @property
    def is_rowwise(self) -> bool:
        return 0 < self._rowwise == len(self.transform)

    def _allocate(self, example: Columns) -> None:
        """Reserve rows like `example`. The system backs their pages only once they are written."""
        storage = self.storage
        capacity, device = storage.max_size, storage.device
        require_memory(capacity * row_bytes(example), device, what=f"A buffer of {capacity:,} rows")
        self._columns = {
            key: torch.empty(capacity, *like.shape, dtype=like.dtype, device=device)
            for key, like in example.items()
        }
        layout = Layout((capacity, *self._time), self._groups, (None, "time") * bool(self.length))
        internals.adopt_rows(storage, layout.build(self._columns, device=device))
        self._announce(0, 0)  # lets the sampler see the storage's size and device

    def extend(self, batch: TensorDictBase) -> Tensor:
        """Store an [env, time] or flat batch, oldest step first, and return the slots it took."""
        self._note_groups(batch)
        return self._slots(*self.append(time_major(columns_of(batch, self._keys()))))

    def add(self, transition: TensorDictBase) -> Tensor:
        """Store one unbatched transition."""
        return self.extend(transition.unsqueeze(0)).squeeze(0)

    def append(self, rows: Columns) -> tuple[int, int]:
        """Store [row, ...] columns. Return the first slot written and the number of slots."""
        total = len(next(iter(rows.values()), ()))
        if not total:
            return internals.write_cursor(self), 0
        if not self._columns:
            self._allocate({key: value[0] for key, value in rows.items()} | self.like)
        self._check(rows)

        capacity = self.storage.max_size
        count = min(total, capacity)
        skipped = total - count  # these would be overwritten by the same call
        with internals.buffer_lock(self), torch.no_grad():
            start = (internals.write_cursor(self) + skipped) % capacity
            before_wrap = min(count, capacity - start)
            targets, sources = [], []
            for key, column in self._columns.items():
                value = rows[key]
                if before_wrap < total:
                    targets.append(column[: count - before_wrap])
                    sources.append(value[skipped + before_wrap :])
                    value = value[skipped : skipped + before_wrap]
                targets.append(column[start : start + before_wrap])
                sources.append(value)
            devices.copy_all(targets, sources)
            internals.count_writes(self, total)
            self._announce(start, count)
        internals.wake_samplers(self)
        return start, count

    def cut(self, num_envs: int) -> None:
        """Mark each env's newest transition as the end of its episode."""
        if self.length or not (count := min(num_envs, len(self))):
            return
        slots, columns = self._slots(internals.write_cursor(self) - count, count), self._columns
        if TRUNCATED in columns:
            columns[TRUNCATED][slots] |= ~columns[DONE][slots]
        columns[DONE][slots] = True

    def state_dict(self) -> dict[str, Any]:
        """Return the state. Its rows are the filled ones only, and share memory with the buffer."""
        rows = {key: filled_part(column, len(self)) for key, column in self._columns.items()}
        return {
            "capacity": self.storage.max_size,
            "rows": nest(rows),
            "writer": self.writer.state_dict(),
            "sampler": self.sampler.state_dict(),
            **save_groups(self._groups),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a state in place, so that compiled steps keep pointing at the right memory."""
        if state_dict["capacity"] != self.storage.max_size:
            raise InputError(
                f"The saved buffer has capacity {state_dict['capacity']:,}, but this one has "
                f"{self.storage.max_size:,}. Build it with the saved size."
            )
        rows = unnest(state_dict["rows"])
        if rows and self._columns:
            if changed := rows.keys() ^ self._columns.keys():
                raise InputError(
                    f"The saved buffer and this one differ in {sorted(map(str, changed))}. "
                    "Build it with the saved environment and n_steps."
                )
            self._check(rows)
        if not self._columns:
            self._groups = load_groups(state_dict)
        self.empty()
        self.append(rows)
        self.writer.load_state_dict(state_dict["writer"])
        self.sampler.load_state_dict(state_dict["sampler"])

    def dumps(self, path: str | Path) -> None:
        Path(path).mkdir(parents=True, exist_ok=True)
        torch.save(self.state_dict(), Path(path) / "buffer.pt")

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(torch.load(Path(path) / "buffer.pt", "cpu", weights_only=True))

    def _note_groups(self, batch: TensorDictBase) -> None:
        if not self._columns:
            self._groups = Layout.of(batch).groups

    def _keys(self) -> Iterable[Key] | None:
        """Return the stored keys, or None until the first batch has decided them."""
        return self._columns.keys() or None

    def _check(self, rows: Columns) -> None:
        # A copy would broadcast a wrong shape, and cast a wrong dtype, without a word.
        for key, column in self._columns.items():
            if rows[key].shape[1:] != column.shape[1:]:
                raise InputError(
                    f"{key!r} has shape {list(rows[key].shape[1:])} per transition, but the buffer "
                    f"holds {list(column.shape[1:])}. Reshape it."
                )
            if rows[key].dtype != column.dtype:
                _require_same_values(key, rows[key], column.dtype)

    def _slots(self, start: int, count: int) -> Tensor:
        slots = torch.arange(start, start + count, device=self.storage.device)
        return slots % self.storage.max_size

    def _announce(self, start: int, count: int) -> None:
        if type(self.sampler) is not RandomSampler:
            slots = self._slots(start, count)
            self.mark_update(slots)
            self.sampler.extend(slots)


class RecentMemory(RingBuffer):
    """A second replay buffer, of the newest `capacity` transitions over all envs.

    >>> from tensordict import TensorDict
    >>> memory = RecentMemory(4)
    >>> step = torch.tensor([[0, 1, 2], [10, 11, 12]])  # [env, time]
    >>> _ = memory.extend(TensorDict(step=step, batch_size=[2, 3]))
    >>> sorted(memory[:]["step"].tolist())
    [1, 2, 11, 12]
    """


def row_bytes(example: Columns) -> int:
    return sum(value.nbytes for value in example.values())


def filled_part(column: Tensor, count: int) -> Tensor:
    # `torch.save` writes all the memory behind a slice. Through DLPack, the same bytes come back
    # as a tensor whose storage ends where its rows do. Only a capsule may be of any GPU.
    return torch.from_dlpack(to_dlpack(column[:count])) if count else column[:0].clone()


def _require_same_values(key: Key, value: Tensor, dtype: torch.dtype) -> None:
    """Refuse values that a buffer of this dtype would change. Mere rounding gets a warning."""
    stored = value.to(dtype)
    changed = ((stored != value) | (stored.to(value.dtype) != value)) & (value == value)
    if not dtype.is_floating_point:
        changed |= value != value
    if not (at := tuple(changed.nonzero()[:1].flatten().tolist())):
        return
    fault = f"{key!r} is {value.dtype}, but the buffer holds {dtype}, as its first rows did"
    fix = "Give every batch the same dtypes, such as 0.0 for 0."
    are_floats = dtype.is_floating_point and value.is_floating_point()
    if not (are_floats and stored[changed].isfinite().all()):
        raise InputError(f"{fault}, so {value[at].item()} would become {stored[at].item()}. {fix}")
    warnings.warn(f"{fault}, so its values are rounded. {fix}", stacklevel=1)
