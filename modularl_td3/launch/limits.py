"""Refuses sizes that are each within their limit, but too much together, before any is built."""

from itertools import pairwise

import torch

from modularl_td3.memory import require_memory
from modularl_td3.recipes.actor_critic import ActorCriticRecipe
from modularl_td3.recipes.base import Recipe
from modularl_td3.recipes.td3 import TD3Recipe

FLOAT = 4  # bytes
WEIGHT = 4 * FLOAT  # itself, its gradient and Adam's two moments


def require_fitting_sizes(recipe: Recipe, row_bytes: int, device: torch.device) -> None:
    networks = [recipe.hidden_sizes]
    if isinstance(recipe, ActorCriticRecipe):
        critic = (*(recipe.critic_hidden_sizes or recipe.hidden_sizes), recipe.critic_outputs())
        networks += [critic] * (recipe.num_critics if isinstance(recipe, TD3Recipe) else 1)
    weights = sum(inputs * outputs for widths in networks for inputs, outputs in pairwise(widths))
    layers = len(networks) * recipe.history_layers * bool(recipe.history)
    activations = sum(map(sum, networks)) + layers * recipe.history * recipe.history_size
    needs = {  # at least, by the settings that decide them
        "hidden_sizes": WEIGHT * weights,
        "history_size": WEIGHT * layers * 8 * recipe.history_size**2,
        "recurrent_size": WEIGHT * bool(recipe.recurrent) * 3 * recipe.recurrent_size**2,
        "batch_size": recipe.batch_size * (row_bytes + FLOAT * activations),
        "frames_per_batch": (recipe.frames_per_batch or 0) * row_bytes,
    }
    fix = f"Lower {max(needs, key=needs.__getitem__)}"
    require_memory(sum(needs.values()), device, what="Training at these sizes", fix=fix)
