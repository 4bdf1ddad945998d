"""The replay memories that an off-policy recipe's settings ask for."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from modularl_td3.errors import InputError
from modularl_td3.recipes.off_policy import OffPolicyRecipe
from modularl_td3.recipes.spaces import Spaces
from modularl_td3.replay.memories import Memories, Recent, Success
from modularl_td3.replay.prioritized import PrioritizedSampler
from modularl_td3.replay.schedule import UpdateSchedule
from modularl_td3.replay.steps import DONE, TERMINATED, TRUNCATED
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
        )
    assert recipe.buffer_size is not None
    return (MemoriesWithoutTimeOuts if recipe.drop_time_outs else Memories)(
        spaces.transition(),
        capacity=recipe.buffer_size,
        batch_size=recipe.batch_size,
        schedule=bursts(recipe.updates_per_step),
        gamma=recipe.gamma,
        device=spaces.device,
        n_steps=recipe.n_steps,
        sampler=_sampler(recipe, recipe.buffer_size),
        recent=recent,
        success=success,
    )


def read_transitions(source: Any) -> TensorDictBase:
    """Take the `prefill` setting: a TensorDict, a nested dict, or a file that holds one."""
    if isinstance(source, str):
        try:
            source = torch.load(Path(source).expanduser(), "cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            reason = getattr(error, "strerror", "it is not a dict of tensors")
            raise InputError(
                f"The prefill file {source} cannot be read ({reason}). "
                "Write it with torch.save(transitions.to_dict(), path)."
            ) from error
    if not isinstance(source, Mapping):
        raise InputError(f"prefill is a {type(source).__name__}. Give a TensorDict or a file.")
    transitions = source.copy() if isinstance(source, TensorDictBase) else TensorDict(source)
    if not transitions.batch_size:
        transitions.auto_batch_size_(1)
    # Any two of the flags give the third.
    done, terminated, truncated = (transitions.get(k, None) for k in (DONE, TERMINATED, TRUNCATED))
    if terminated is not None and truncated is not None:
        transitions.setdefault(DONE, terminated.logical_or(truncated))
    elif terminated is not None and done is not None:
        transitions[TRUNCATED] = done.logical_and(terminated.logical_not().view_as(done))
    return transitions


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
