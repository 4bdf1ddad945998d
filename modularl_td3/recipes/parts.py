"""The parts that several recipes build in the same way."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from modularl_td3.columns import Key
from modularl_td3.errors import InputError
from modularl_td3.learners.optimizers import LearningRate
from modularl_td3.modules.architecture import Architecture
from modularl_td3.recipes.settings import ReplaySettings, Settings
from modularl_td3.replay.memories import Memories, Recent, Success
from modularl_td3.replay.prioritized import PrioritizedSampler
from modularl_td3.replay.schedule import UpdateSchedule
from modularl_td3.replay.steps import DONE, REWARD, TERMINATED, TRUNCATED
from modularl_td3.replay.success import positive_reward
from modularl_td3.settings.import_names import named_function


@dataclass(frozen=True)
class Task:
    """What a recipe needs to know of the environment."""

    architecture: Architecture
    action_spec: TensorSpec  # of one environment, on the CPU
    device: torch.device

    @classmethod
    def of(cls, env: EnvBase, settings: Settings, device: torch.device) -> Self:
        shared = vars(settings).keys() & {field.name for field in fields(Architecture)}
        architecture = Architecture.from_env(env, **{k: getattr(settings, k) for k in shared})
        if settings.discrete != bool(architecture.num_actions):
            needs, has, fit = "continuous", "discrete", "dqn or ppo-transformer"
            if settings.discrete:
                needs, has, fit = has, needs, "td3"
            raise InputError(
                f"The recipe {settings.recipe} needs {needs} actions, but this environment's are "
                f"{has}. Use --recipe {fit}."
            )
        return cls(architecture, env.full_action_spec["action"][0].to("cpu"), device)

    def transition(self) -> TensorDict:
        """Return one transition of zeros, with the entries that replay keeps."""
        state: dict[Key, Any] = {
            entry.key: torch.zeros(entry.shape, dtype=getattr(torch, entry.dtype))
            for entry in self.architecture.observations
        }
        for key, side in self.architecture.windows.items():
            state[key] = torch.zeros(side.window_shape)
        flags = dict.fromkeys((DONE, TERMINATED, TRUNCATED), torch.zeros(1, dtype=torch.bool))
        action = self.action_spec.zero()
        return TensorDict(state | {"action": action, "next": state, REWARD: torch.zeros(1)} | flags)


def learning_rate(settings: Settings, own: float | None = None) -> LearningRate:
    first = settings.lr if own is None else own
    updates, drop = settings.lr_decay_updates, 1 - settings.lr_floor
    return (lambda count: first * (1 - drop * min(count / updates, 1))) if updates else first


def make_memories(settings: ReplaySettings, task: Task) -> Memories:
    def bursts(updates_per_step: Any) -> UpdateSchedule:
        return UpdateSchedule(updates_per_step * settings.update_every, settings.update_every)

    recent = success = None
    if settings.recent_updates_per_step:
        recent = Recent(bursts(settings.recent_updates_per_step), settings.recent_share)
    if settings.success_updates_per_step:
        success = Success(
            bursts(settings.success_updates_per_step),
            settings.success_size,
            settings.success_window,
            named_function("success_predicate", settings.success_predicate) or positive_reward,
        )
    assert settings.buffer_size is not None
    return Memories(
        task.transition(),
        capacity=settings.buffer_size,
        batch_size=settings.batch_size,
        schedule=bursts(settings.updates_per_step),
        gamma=settings.gamma,
        device=task.device,
        n_steps=settings.n_steps,
        sampler=_sampler(settings, settings.buffer_size),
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


def _sampler(settings: ReplaySettings, capacity: int) -> PrioritizedSampler | None:
    if settings.replay == "uniform":
        return None
    assert settings.priority_alpha is not None
    if settings.replay == "lap":
        return PrioritizedSampler.lap(capacity, alpha=settings.priority_alpha)
    return PrioritizedSampler(
        capacity,
        alpha=settings.priority_alpha,
        beta=settings.priority_beta,
        anneal_batches=settings.priority_anneal_updates or None,
    )
