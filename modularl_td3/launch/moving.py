"""What changes, and what must not, when a run goes on on another device."""

from dataclasses import replace
from typing import Any

import torch

from modularl_td3.console import console
from modularl_td3.envs import mujoco
from modularl_td3.launch.resolve import Values
from modularl_td3.recipes.base import Recipe


def moved(saved: Values, device: torch.device | str | None) -> Values:
    if device is None:
        return saved
    if saved.get("bf16") and not str(device).startswith("cuda"):
        console.print(f"bf16 is for CUDA, so on {device} the run goes on in float32.")
        saved = saved | {"bf16": False}
    return saved | {"device": str(device)}


def with_its_simulator(recipe: Recipe, state: dict[str, Any]) -> Recipe:
    """For a MuJoCo task, "auto" means Warp on CUDA and Gymnasium elsewhere. Their states differ."""
    snapshot = state.get("collector", {}).get("env")  # an offline run has no collector
    has_both = (
        isinstance(recipe.env, str) and f"{recipe.env.removesuffix('-v5')}-v5" in mujoco.TASKS
    )
    if recipe.backend != "auto" or recipe.workers or not has_both:
        return recipe
    return replace(recipe, backend="batched" if snapshot and "qpos" in snapshot else "gymnasium")
