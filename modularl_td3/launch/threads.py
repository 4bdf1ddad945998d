"""How many threads a run's networks can use."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING

from modularl_td3.recipes.base import Recipe

if TYPE_CHECKING:
    from modularl_td3.modules.architecture import Architecture

WORK_PER_THREAD = 4_000_000  # multiply-adds in a forward pass; less does not repay the waking


def useful_threads(recipe: Recipe, architecture: Architecture | None = None) -> int:
    """Without the `architecture`, which the environment decides, no images are counted."""
    work = sum(inputs * outputs for inputs, outputs in pairwise((*recipe.hidden_sizes, 1)))
    work += 4 * recipe.history * recipe.history_size**2
    if architecture is not None and architecture.all_images:
        work += _work_on_images(architecture)
    return max(1, recipe.batch_size * work // WORK_PER_THREAD)


def _work_on_images(architecture: Architecture) -> int:
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from modularl_td3.modules.images import ImageEncoder

    channels, size = architecture.encoder_channels, architecture.encoder_size
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        for image in architecture.all_images:
            frames = architecture.stacks.get(image, image)
            encoder = ImageEncoder(image, frames, channels=channels, size=size)
            encoder(torch.zeros(frames.shape, dtype=torch.uint8))
    return counter.get_total_flops() // 2
