"""The random shifts of DrQ-v2 (Yarats et al., 2021, arXiv 2107.09645)."""

from functools import partial

import torch
from tensordict import TensorDictBase
from torch import Tensor

from modularl_td3 import checks
from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import dotted
from modularl_td3.modules.images import Geometry

SIDE_PER_PIXEL = 21  # the paper shifts images of 84×84 by up to 4 pixels


class RandomShift:
    """Shifts the images that the networks read, for `replay_buffer.append_transform`.

    Each row moves by its own whole number of pixels, up to `most` in either direction, and the
    edge fills the gap. The frames of a stack move together, and those under "next" on their own.
    By default `most` is the shorter side divided by 21 and rounded: 4 at 84×84, and 2 at 32×32.

    >>> from tensordict import TensorDict
    >>> from modularl_td3.modules.entries import Entry
    >>> shift = RandomShift(Architecture(observations=(Entry("camera", (16, 16), "uint8"),)))
    >>> dot = torch.zeros(100, 16, 16, dtype=torch.uint8)
    >>> dot[:, 8, 8] = 255
    >>> shift(TensorDict(camera=dot, batch_size=[100]))["camera"].nonzero()[:, 1].unique().tolist()
    [7, 8, 9]
    """

    def __init__(self, architecture: Architecture, most: int | None = None) -> None:
        self._plan = []
        for image in architecture.all_images:
            geometry = Geometry.of(image.shape)
            side = min(geometry.height, geometry.width)
            reach = round(side / SIDE_PER_PIXEL) if most is None else most
            if 2 * checks.count("the shift", reach, least=0) >= side:
                raise InputError(
                    f"A shift of {reach} pixels would move half of {dotted(image.key)!r} out of "
                    f"sight, as its shorter side has {side}. Lower it."
                )
            self._plan.append((image, architecture.stacks.get(image, image), geometry, reach))
        if not self._plan:
            raise InputError("The architecture has no image to shift. Leave RandomShift out.")

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        batch = batch.copy()
        for image, source, geometry, reach in self._plan:
            parts = [batch, *([batch["next"]] if "next" in batch else [])] if reach else []
            for part in parts:
                pixels = source.check(part.get(source.key, None))
                rows = pixels.shape[: -len(source.shape)].numel()
                stacks = pixels.reshape(rows, -1 if rows else 0, *geometry[1:])
                shifted = _shifted(stacks, reach).view(pixels.shape) if rows else pixels
                part.set(source.key, shifted)
                if source != image and image.key in part:  # for a network that reads one frame
                    part.set(image.key, shifted.select(-len(source.shape), -1))
        return batch


def _shifted(stacks: Tensor, reach: int) -> Tensor:
    """[row, plane, height, width, colour] -> [row × plane × height, width × colour]"""
    rows, planes, height, width, colours = stacks.shape
    padded = stacks.new_empty(rows, planes, height, width + 2 * reach, colours)
    padded[..., reach:-reach, :] = stacks
    padded[..., :reach, :], padded[..., -reach:, :] = stacks[..., :1, :], stacks[..., -1:, :]
    numbers = partial(torch.arange, device=stacks.device)
    top, left = torch.randint(2 * reach + 1, (2, rows, 1, 1), device=stacks.device)
    lines = numbers(rows * planes).view(rows, planes, 1) * height
    lines = lines + (numbers(height) + top - reach).clamp(0, height - 1)
    windows = padded.view(-1).unfold(0, width * colours, colours)
    return windows.index_select(0, (lines * (width + 2 * reach) + left).flatten())
