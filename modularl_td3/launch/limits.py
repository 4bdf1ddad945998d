"""Refuses sizes that no machine, or not this one, could train with, before anything is built."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING

import psutil

from modularl_td3.errors import InputError
from modularl_td3.recipes.base import Recipe

if TYPE_CHECKING:
    from modularl_td3.recipes.spaces import Spaces

MOST_LAYERS = 1000
MOST_PRIORITIES = 2**27
FLOAT_BYTES = 4
COPIES_OF_A_WEIGHT = 4  # itself, its gradient and Adam's two moments


def require_within_limits(recipe: Recipe) -> None:
    """Check the limits that a setting's own `most` cannot express."""
    values = vars(recipe)
    for name in "hidden_sizes", "critic_hidden_sizes":
        if widths := values.get(name):
            _require_at_most(f"The number of layers in {name}", len(widths), MOST_LAYERS)
    if values.get("replay", "uniform") != "uniform" and values.get("buffer_size"):
        _require_at_most("With priorities, buffer_size", values["buffer_size"], MOST_PRIORITIES)


def require_memory(recipe: Recipe, spaces: Spaces) -> None:
    """Sizes that are each within their limit may still be too much together."""
    import torch

    device = spaces.device
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    else:
        total = psutil.virtual_memory().total
    needs = _least_bytes(recipe, spaces.transition().bytes())
    if (needed := sum(needs.values())) > total:
        raise InputError(
            f"These sizes need at least {needed / 2**30:,.1f} GiB, but {device} has "
            f"{total / 2**30:,.1f} GiB in all. Lower {max(needs, key=needs.__getitem__)}."
        )


def _least_bytes(recipe: Recipe, row: int) -> dict[str, int]:
    """By the settings that decide them."""
    values = vars(recipe)
    critic = (*(values.get("critic_hidden_sizes") or recipe.hidden_sizes), values.get("atoms", 1))
    networks = [recipe.hidden_sizes, *[critic] * values.get("num_critics", 0)]
    weights = sum(inputs * outputs for widths in networks for inputs, outputs in pairwise(widths))
    layers = len(networks) * recipe.history_layers * bool(recipe.history)
    activations = sum(map(sum, networks)) + layers * recipe.history * recipe.history_size
    return {
        "hidden_sizes": FLOAT_BYTES * COPIES_OF_A_WEIGHT * weights,
        "history_size": FLOAT_BYTES * COPIES_OF_A_WEIGHT * layers * 8 * recipe.history_size**2,
        "batch_size": recipe.batch_size * (row + FLOAT_BYTES * activations),
        "frames_per_batch": (recipe.frames_per_batch or 0) * row,
    }


def _require_at_most(name: str, value: float, limit: int) -> None:
    if value > limit:
        raise InputError(f"{name} is {value:,.15g}, but may be at most {limit:,}. Lower it.")
