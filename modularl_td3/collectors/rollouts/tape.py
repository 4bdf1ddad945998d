"""Fixed memory that a captured step writes its row into, and that batches are read from."""

import numpy as np
import torch
from torch import Tensor

from modularl_td3 import devices
from modularl_td3.columns import Columns

TAPE_STEPS, TAPE_BYTES = 256, 2**24
# Reading fewer steps at once would touch each cache line of the batch several times.
STEPS_WORTH_READING = 32
HUGE_PAGES_FROM = 2**22  # bytes; NumPy's threshold


class Tape:
    """Holds rows like `row` as [time, env, ...], so that a step writes one stretch of each track.

    `usual_steps` is the length of most batches. The tape outgrows `TAPE_BYTES` only to hold those.
    """

    def __init__(self, row: Columns, usual_steps: int) -> None:
        affordable = TAPE_BYTES // sum(value.nbytes for value in row.values())
        self.length = min(TAPE_STEPS, max(affordable, min(usual_steps, STEPS_WORTH_READING)))
        self._cursor = next(iter(row.values())).new_zeros(1, dtype=torch.long)
        if devices.is_accelerator(self._cursor.device) and usual_steps == 1:
            self.length = 1  # which needs no rewinding
        self._tracks = {
            key: value.new_zeros(self.length, *value.shape) for key, value in row.items()
        }
        self._views: dict[int, Columns] = {}  # by number of steps; slicing costs more than copying

    def rewind(self) -> None:
        if self.length > 1:
            self._cursor.zero_()

    def write(self, row: Columns) -> None:
        """A track that the row has no entry for stays zero."""
        for key, track in self._tracks.items():
            if key in row:
                track.index_copy_(0, self._cursor, row[key].unsqueeze(0))
        if self.length > 1:
            self._cursor.add_(1)

    def new_batch(self, steps: int) -> Columns:
        """Return uninitialised [env, time, ...] tensors to `read` into."""
        return {
            key: _empty(track, (track.shape[1], steps, *track.shape[2:]))
            for key, track in self._tracks.items()
        }

    def read(self, batch: Columns, start: int, count: int) -> None:
        """Copy the tape's first `count` steps into the batch, from its step `start` on."""
        if count not in self._views:
            tracks = self._tracks.items()
            self._views[count] = {key: track[:count].transpose(0, 1) for key, track in tracks}
        views = self._views[count]
        columns = [batch[key] for key in views]
        if count < columns[0].shape[1]:
            columns = [column[:, start : start + count] for column in columns]
        devices.copy_all(columns, list(views.values()))


def _empty(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    size = torch.Size(shape).numel() * like.itemsize
    if size < HUGE_PAGES_FROM or not like.is_cpu:
        return like.new_empty(shape)
    # NumPy asks the system for huge pages. Small ones would take longer to map than to fill.
    return torch.from_numpy(np.empty(size, np.uint8)).view(like.dtype).view(shape)
