"""Draws uniform batches on an accelerator, with one graph for all the columns."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torchrl.data import ReplayBuffer

from modularl_td3.capture import Captured
from modularl_td3.columns import Columns
from modularl_td3.internals.torchrl import buffer_lock

INDICES_AT_ONCE = 2**18


class Gather:
    """Selects `size` of the `rows` into one batch, which each selection overwrites."""

    def __init__(self, rows: Columns, size: int, *, compile: bool) -> None:
        self._rows, self._size = rows, size
        self._batch = batch = {
            key: row.new_empty(size, *row.shape[1:]) for key, row in rows.items()
        }

        def select(index: Tensor) -> None:
            for key, row in rows.items():
                batch[key].copy_(row.index_select(0, index))

        self._select = Captured(select, name="sampling", enabled=compile)

    def serves(self, rows: Columns, size: int) -> bool:
        same_keys = rows.keys() == self._rows.keys()
        return size == self._size and same_keys and all(rows[k] is self._rows[k] for k in rows)

    def batches(self, buffer: ReplayBuffer, times: int) -> Iterator[Columns]:
        at_once = max(1, INDICES_AT_ONCE // self._size)
        device = next(iter(self._rows.values())).device
        for done in range(0, times, at_once):
            with buffer_lock(buffer):
                count = self._size * min(at_once, times - done)
                drawn, _ = buffer.sampler.sample(buffer.storage, count)
            for index in drawn.to(device).split(self._size):
                with buffer_lock(buffer), torch.no_grad():
                    self._select(index)
                yield dict(self._batch)
