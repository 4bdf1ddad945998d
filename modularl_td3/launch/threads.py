"""How many threads a run's networks can use."""

from itertools import pairwise

import torch
from torch.utils.flop_counter import FlopCounterMode

from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.images import ImageEncoder
from modularl_td3.recipes.base import Recipe

# Multiply-adds in a forward pass. A second thread pays sooner, as it can take a critic of its own.
WORK_FOR_TWO, WORK_PER_THREAD = 400_000, 4_000_000


def useful_threads(recipe: Recipe, architecture: Architecture) -> int:
    work = sum(inputs * outputs for inputs, outputs in pairwise((*recipe.hidden_sizes, 1)))
    work += 4 * recipe.history * recipe.history_size**2
    work += 6 * bool(recipe.recurrent) * recipe.recurrent_size**2
    work = recipe.batch_size * (work + _work_on_images(architecture))
    return max(1 + (recipe.compile and work >= WORK_FOR_TWO), work // WORK_PER_THREAD)


def _work_on_images(architecture: Architecture) -> int:
    if not architecture.all_images:
        return 0
    channels, size = architecture.encoder_channels, architecture.encoder_size
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        for image in architecture.all_images:
            frames = architecture.stacks.get(image, image)
            encoder = ImageEncoder(image, frames, channels=channels, size=size)
            encoder(torch.zeros(frames.shape, dtype=torch.uint8))
    return counter.get_total_flops() // 2
