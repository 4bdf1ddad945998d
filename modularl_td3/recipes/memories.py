"""The replay buffers that an off-policy recipe's settings ask for."""

import math
from typing import Any

import gymnasium as gym

from modularl_td3.envs.gym.adapter import GymnasiumAdapter
from modularl_td3.envs.gym.methods import env_method
from modularl_td3.errors import InputError
from modularl_td3.modules.entries import dotted
from modularl_td3.modules.history import HistoryWindow
from modularl_td3.modules.images import is_image
from modularl_td3.modules.shifts import RandomShift
from modularl_td3.recipes.off_policy import OffPolicyRecipe
from modularl_td3.recipes.spaces import Spaces
from modularl_td3.replay.frames import Camera
from modularl_td3.replay.hindsight import Hindsight
from modularl_td3.replay.memories import Cameras, Memories, Recent, Success, main_rows
from modularl_td3.replay.prioritized import PrioritizedSampler
from modularl_td3.replay.schedule import UpdateSchedule
from modularl_td3.replay.success import positive_reward
from modularl_td3.replay.time_outs import MemoriesWithoutTimeOuts
from modularl_td3.settings.import_names import named_function


def make_memories(recipe: OffPolicyRecipe, spaces: Spaces) -> Memories:
    def bursts(updates_per_step: Any) -> UpdateSchedule:
        return UpdateSchedule(updates_per_step * recipe.update_every, recipe.update_every)

    recent = success = None
    if recipe.recent_updates_per_step:
        recent = Recent(bursts(recipe.recent_updates_per_step), recipe.recent_share)
    if recipe.success_updates_per_step:
        success = Success(
            bursts(recipe.success_updates_per_step),
            recipe.success_size,
            recipe.success_window,
            named_function("success_predicate", recipe.success_predicate) or positive_reward,
            patience=min(Success.patience, math.ceil(recipe.steps / 2)),
        )
    assert recipe.buffer_size is not None
    hindsight = _hindsight(recipe, spaces) if recipe.hindsight else None
    return (MemoriesWithoutTimeOuts if recipe.drop_time_outs else Memories)(
        spaces.transition(),
        capacity=recipe.buffer_size,
        batch_size=recipe.batch_size,
        schedule=bursts(recipe.updates_per_step),
        gamma=recipe.gamma,
        device=spaces.device,
        n_steps=recipe.n_steps,
        sampler=_sampler(recipe, main_rows(recipe.buffer_size, hindsight)),
        recent=recent,
        success=success,
        hindsight=hindsight,
        cameras=_cameras(recipe, spaces),
    )


def _hindsight(recipe: OffPolicyRecipe, spaces: Spaces) -> Hindsight:
    env, architecture = spaces.env, spaces.architecture
    if env is None:
        raise InputError("hindsight needs an environment's compute_reward. Name the environment.")
    entries = {entry.key: entry for entry in architecture.observations}
    for key in ("achieved_goal", "desired_goal"):
        if key not in entries:
            raise InputError(
                f"hindsight needs a Dict observation with a Box named {key!r}, but its entries are "
                f"{', '.join(map(dotted, entries))}. Add it, or leave hindsight out."
            )
        if is_image(entries[key]) and not architecture.flat_images:
            raise InputError(f"{key} is an image, which hindsight relabels only with flat_images.")
    if "desired_goal" not in architecture.for_actor().observation_keys:
        raise InputError("hindsight needs an actor that sees desired_goal. Add it to actor_keys.")
    if (compute_reward := env_method(env, "compute_reward")) is None:
        raise InputError(
            "hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info), "
            "but it has no such method. Add it, or leave hindsight out."
        )
    owner = getattr(compute_reward, "__self__", None)  # a TorchRL env may wrap Gymnasium's
    return Hindsight(
        compute_reward,
        env_method(env, "compute_terminated"),
        goals=recipe.hindsight,
        tensors=not (isinstance(env, GymnasiumAdapter) or isinstance(owner, gym.Env)),
        n_steps=recipe.n_steps,
        gamma=recipe.gamma,
        window=HistoryWindow(architecture) if architecture.history else None,
    )


def _cameras(recipe: OffPolicyRecipe, spaces: Spaces) -> Cameras | None:
    architecture = spaces.architecture
    stacks = {image: stack.key for image, stack in architecture.stacks.items()}
    images = [] if architecture.flat_images else filter(is_image, architecture.observations)
    if not (cameras := [Camera(image.key, stacks.get(image)) for image in images]):
        return None
    shifts = architecture.all_images and recipe.image_shift != 0
    augment = RandomShift(architecture, recipe.image_shift) if shifts else None
    return Cameras(cameras, recipe.num_envs or 1, augment)


def _sampler(recipe: OffPolicyRecipe, capacity: int) -> PrioritizedSampler | None:
    if recipe.replay == "uniform":
        return None
    assert recipe.priority_alpha is not None
    if recipe.replay == "lap":
        return PrioritizedSampler.lap(capacity, alpha=recipe.priority_alpha)
    return PrioritizedSampler(
        capacity,
        alpha=recipe.priority_alpha,
        beta=recipe.priority_beta,
        anneal_batches=recipe.priority_anneal_updates or None,
    )
