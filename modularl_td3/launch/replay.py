"""Builds a run's replay for its task and its policy, and puts the logged rows into it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from modularl_td3.datasets.batches import in_batches
from modularl_td3.envs.gym.adapter import GymnasiumAdapter
from modularl_td3.envs.gym.methods import env_method
from modularl_td3.errors import InputError
from modularl_td3.launch.task import Task
from modularl_td3.launch.unused import refuse_unused
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import Entry, dotted
from modularl_td3.modules.history import HistoryWindow
from modularl_td3.modules.images import is_image
from modularl_td3.modules.shifts import RandomShift
from modularl_td3.recipes.base import Unused
from modularl_td3.recipes.off_policy import OffPolicyRecipe
from modularl_td3.replay.frames import Camera, Cameras
from modularl_td3.replay.hindsight import Hindsight
from modularl_td3.replay.pipeline import Replay, summed_keys
from modularl_td3.settings.replay import ReplaySettings

HELD_OUT_ROWS, HELD_OUT_BYTES = 4096, 2**25  # more would slow every row of metrics


def make_replay(
    recipe: OffPolicyRecipe,
    task: Task,
    architecture: Architecture,
    states: Sequence[Entry],  # of a recurrent policy
    capacity: int,
) -> Replay:
    example = task.transition(architecture)
    for name in recipe.info_keys or ():
        example["next", "info", name] = torch.zeros(1)
    for entry in states:
        example[entry.key] = example["next", entry.key] = entry.zeros()
    if states:
        _require_sequences_can_serve(recipe)
        example["is_init"] = torch.zeros(1, dtype=torch.bool)
    else:
        refuse_unused(recipe, {"sequence_length": Unused(None, "recurrent", "given")})
    relabels = recipe.hindsight > 0
    return Replay(
        recipe,
        example,
        capacity=capacity,
        batch_size=recipe.batch_size,
        gamma=recipe.gamma,
        device=task.device,
        hindsight=_hindsight(recipe, recipe.gamma, task.env, architecture) if relabels else None,
        cameras=_cameras(recipe, architecture, task.num_envs),
        sequences=bool(states),
        arrange=recipe.replay_transforms,
    )


def fill(replay: Replay, log: TensorDictBase, architecture: Architecture) -> None:
    """Logged episodes pass the same transforms as collected ones."""
    for batch in in_batches(log, architecture):
        replay.store(batch.to(replay.main.storage.device))
    replay.cut(1)


def as_replayed(
    log: TensorDictBase, recipe: OffPolicyRecipe, task: Task, architecture: Architecture
) -> dict[str, Any]:
    """Return evenly spaced rows of a log as a learner would get them, without random changes."""
    if not len(log):
        return {}
    plain = replace(recipe, hindsight=0, image_shift=0, replay="uniform")
    on_cpu = replace(task, device=torch.device("cpu"))
    fill(replay := make_replay(plain, on_cpu, architecture, (), len(log)), log, architecture)
    most = min(HELD_OUT_ROWS, max(1, HELD_OUT_BYTES // replay.main[:1].bytes()))
    return replay.main[torch.arange(0, len(replay.main), -(-len(log) // most))].to_dict()


def _require_sequences_can_serve(recipe: OffPolicyRecipe) -> None:
    for name, is_given in {
        "dataset": recipe.dataset is not None,
        "prefill": recipe.prefill is not None,
        "hindsight": recipe.hindsight,
        "success_updates_per_step": recipe.success_updates_per_step,
    }.items():
        if is_given:
            raise InputError(
                f"{name} makes rows without the states that a recurrent actor had, which its "
                f"sequences start from. Leave {name} out, or give the networks a history instead."
            )
    if recipe.batch_size % recipe.sequence_length:
        raise InputError(
            f"batch_size is {recipe.batch_size}, but counts the steps of whole sequences. Make it "
            f"a multiple of sequence_length, which is {recipe.sequence_length}."
        )


def _hindsight(
    settings: ReplaySettings, gamma: float, env: EnvBase | None, architecture: Architecture
) -> Hindsight:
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
        goals=settings.hindsight,
        tensors=not (isinstance(env, GymnasiumAdapter) or isinstance(owner, gym.Env)),
        n_steps=settings.n_steps,
        gamma=gamma,
        reward_keys=summed_keys(settings),
        window=HistoryWindow(architecture) if architecture.history else None,
    )


def _cameras(settings: ReplaySettings, architecture: Architecture, envs: int) -> Cameras | None:
    stacks = {image: stack.key for image, stack in architecture.stacks.items()}
    images = [] if architecture.flat_images else filter(is_image, architecture.observations)
    if not (cameras := [Camera(image.key, stacks.get(image)) for image in images]):
        return None
    shifts = architecture.all_images and settings.image_shift != 0
    augment = RandomShift(architecture, settings.image_shift) if shifts else None
    return Cameras(cameras, envs, augment)
