"""Keeps each frame of a camera once, so that rows hold only the numbers of their frames.

A step brings one new frame: that of its next observation. Frames of steps are numbered from 1 up.
Those that no step led to, as at an episode's start, are numbered from -1 down. 0 is a black frame.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase, unravel_key
from torch import Tensor

from modularl_td3.columns import Columns, Key, flat
from modularl_td3.memory import require_memory
from modularl_td3.replay.layout import Layout
from modularl_td3.replay.ring import filled_part
from modularl_td3.replay.steps import as_batch, columns_of

FIRST_SPARE_SHARE = 1 / 32  # of the steps; enough for episodes of 32 steps, and it grows


class Camera(NamedTuple):
    """The key of an image, and that of its stack of frames, if it has one."""

    image: Key
    stack: Key | None


class Cameras(NamedTuple):
    """Asks replay to keep each frame once, and to pass its samples through `augment`."""

    cameras: Sequence[Camera]
    num_envs: int  # the most that a batch will have
    augment: Callable[[TensorDictBase], TensorDictBase] | None = None

    def numbered(self, example: Columns) -> Columns:
        """Return one transition as it is stored."""
        row = dict(example)
        for camera in self.cameras:
            numbers = torch.zeros(len(_pop_stacks(row, camera, batch_dims=0)[0]), dtype=torch.long)
            row |= _as_entries(camera, numbers, numbers)
        return row

    def depth(self, example: Columns) -> int:
        return max(len(example[one.stack]) if one.stack else 1 for one in self.cameras)

    def bytes(self, example: Columns, steps: int) -> int:
        return (steps + _spare_size(steps)) * sum(example[one.image].nbytes for one in self.cameras)


class FrameRing:
    """The last frames of a numbered series, with frame n in slot (n - 1) % size."""

    def __init__(self, size: int, like: Tensor, device: torch.device) -> None:
        self.frames = torch.empty(size, *like.shape, dtype=like.dtype, device=device)
        self.count = 0

    def add(self, frames: Tensor) -> Tensor:
        """Store no more than `size` frames, and return their numbers."""
        numbers = torch.arange(self.count + 1, self.count + 1 + len(frames), device=frames.device)
        self.frames.index_copy_(0, (numbers - 1) % len(self.frames), frames)
        self.count += len(frames)
        return numbers

    def get(self, numbers: Tensor) -> Tensor:
        return self.frames.index_select(0, (numbers - 1) % len(self.frames))

    def grow(self, size: int) -> None:
        old = self.frames
        require_memory(size * old[0].nbytes, old.device, what=f"A buffer of {size:,} more frames")
        numbers = torch.arange(max(self.count - len(old), 0), self.count, device=old.device) + 1
        kept = self.get(numbers)
        self.frames = old.new_zeros(size, *old.shape[1:])
        self.count -= len(kept)
        self.add(kept)

    def state_dict(self) -> dict[str, Any]:
        frames = filled_part(self.frames, min(self.count, len(self.frames)))
        return {"size": len(self.frames), "count": self.count, "frames": frames}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["size"] != len(self.frames):
            self.frames = self.frames.new_empty(state["size"], *self.frames.shape[1:])
        self.frames[: len(state["frames"])] = state["frames"]
        self.count = state["count"]


class CameraFrames:
    """One camera's frames of the last `steps` steps. Stacks are [..., depth, *frame]."""

    def __init__(self, steps: int, like: Tensor, device: torch.device) -> None:
        self._stepped = FrameRing(steps, like, device)
        self._spare = FrameRing(_spare_size(steps), like, device)
        self.device = device
        # For each lot of spare frames that may be in use: the counts of both rings as it came.
        self._lots: deque[list[int]] = deque()
        self._held = torch.zeros(0, dtype=torch.long)  # [env, depth]: each env's newest stack

    def number_steps(self, stacks: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        """Store [env, time] steps, and return the numbers of their stacks and of the next ones."""
        num_envs, length, depth = stacks.shape[:3]
        # What a step's stack is if it follows on from the step before.
        follows = torch.cat([stacks[:, :-1, 1:], new[:, :-1, None]], dim=2) == stacks[:, 1:]
        starts = stacks.new_ones(num_envs, length, dtype=torch.bool)
        starts[:, 1:] = ~follows.flatten(2).all(2)
        numbers = stacks.new_zeros(num_envs, length, depth, dtype=torch.long)
        if len(self._held):
            numbers[:, 0] = self._held
            starts[:, 0] = (self.get(numbers[:, 0]) != stacks[:, 0]).flatten(1).any(1)
        if len(at := starts.nonzero()):
            numbers[*at.T] = self._number_spare(stacks[*at.T])
        added = self._stepped.add(new.transpose(0, 1).flatten(0, 1)).view(length, num_envs).T

        time = torch.arange(length, device=stacks.device)
        start = (time * starts).cummax(1).values[..., None]  # [env, time, 1]
        place = time[:, None] - start + torch.arange(depth + 1, device=stacks.device)
        env = torch.arange(num_envs, device=stacks.device)[:, None, None]
        of_start = numbers[env, start, place.clamp(max=depth - 1)]
        of_steps = added[env, (start + place - depth).clamp(min=0)]
        both = of_start.where(place < depth, of_steps)  # the stack's frames, then the new one
        self._held = both[:, -1, 1:].clone()
        return both[..., :-1], both[..., 1:]

    def _number_spare(self, stacks: Tensor) -> Tensor:
        """Store the frames of [row, depth, *frame], and return their numbers."""
        frames = stacks.flatten(0, 1)
        shown = frames.flatten(1).amax(1).nonzero()[:, 0]
        self._reserve(len(shown))
        numbers = frames.new_zeros(len(frames), dtype=torch.long)
        numbers[shown] = -self._spare.add(frames[shown])
        return numbers.view(stacks.shape[:2])

    def get(self, numbers: Tensor) -> Tensor:
        flat_numbers = numbers.flatten().to(self.device)
        frames = self._stepped.get(flat_numbers.clamp(min=1))
        if frames.is_cpu:  # a GPU would have to be waited for
            others = (flat_numbers <= 0).nonzero()[:, 0]
            frames[others] = self._spare.get((-flat_numbers[others]).clamp(min=1))
            frames[(flat_numbers == 0).nonzero()[:, 0]] = 0
            return frames.unflatten(0, numbers.shape)
        spare = self._spare.get((-flat_numbers).clamp(min=1))
        kind = flat_numbers.view(-1, *[1] * (frames.ndim - 1))
        return (frames * (kind > 0) + spare * (kind < 0)).unflatten(0, numbers.shape)

    def cut(self) -> None:
        self._held = self._held[:0]

    def state_dict(self) -> dict[str, Any]:
        return {
            "stepped": self._stepped.state_dict(),
            "spare": self._spare.state_dict(),
            "lots": torch.tensor(self._lots, dtype=torch.long),
            "held": self._held.clone(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stepped.load_state_dict(state["stepped"])
        self._spare.load_state_dict(state["spare"])
        self._lots = deque(state["lots"].tolist())
        self._held = state["held"].to(self.device, copy=True)

    def _reserve(self, count: int) -> None:
        """A spare frame lasts as long as those of the steps that it came with."""
        now, size = self._stepped.count, len(self._spare.frames)
        self._lots.append([now, self._spare.count])
        while now - self._lots[0][0] >= len(self._stepped.frames):
            self._lots.popleft()
        if (needed := self._spare.count + count - self._lots[0][1]) > size:
            self._spare.grow(max(needed, 3 * size // 2))


class Frames:
    """The frames of all cameras. `example` is one transition, with whole images and stacks."""

    def __init__(
        self, cameras: Sequence[Camera], example: Columns, steps: int, device: torch.device
    ) -> None:
        self._stores = {one: CameraFrames(steps, example[one.image], device) for one in cameras}

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        """Store the images of [env, time] steps, and return those with numbers for them."""
        steps = columns_of(batch)
        for camera, store in self._stores.items():
            now, after = _pop_stacks(steps, camera, batch_dims=2)
            stacks, new = now.to(store.device), after[:, :, -1].to(store.device)
            steps |= _as_entries(camera, *store.number_steps(stacks, new))
        return as_batch(steps)

    def with_images(self, rows: Columns) -> Columns:
        """Undo the numbering."""
        rows = dict(rows)
        for camera, store in self._stores.items():
            for side, key in enumerate(_with_next(camera.image)):
                stack = store.get(rows[key])
                rows[key] = stack.select(rows[key].ndim - 1, -1)
                if camera.stack is not None:
                    rows[_with_next(camera.stack)[side]] = stack
        return rows

    def restore(self, batch: TensorDictBase) -> TensorDictBase:
        """Do `with_images` as a replay buffer's transform."""
        return Layout.of(batch).build(self.with_images(flat(batch)), device=batch.device)

    def cut(self) -> None:
        for store in self._stores.values():
            store.cut()

    def state_dict(self) -> dict[str, Any]:
        return {str(n): store.state_dict() for n, store in enumerate(self._stores.values())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for n, store in enumerate(self._stores.values()):
            store.load_state_dict(state[str(n)])


def _spare_size(steps: int) -> int:
    return math.ceil(steps * FIRST_SPARE_SHARE)


def _pop_stacks(columns: Columns, camera: Camera, *, batch_dims: int) -> list[Tensor]:
    """Take out a camera's entries. Return its stack and the next one: of one frame, if none."""
    images = [columns.pop(key) for key in _with_next(camera.image)]
    if camera.stack is None:
        return [image.unsqueeze(batch_dims) for image in images]
    return [columns.pop(key) for key in _with_next(camera.stack)]


def _as_entries(camera: Camera, *numbers: Tensor) -> Columns:
    """The numbers take the image's place."""
    return dict(zip(_with_next(camera.image), numbers, strict=True))


def _with_next(key: Key) -> tuple[Key, Key]:
    return key, unravel_key(("next", key))
