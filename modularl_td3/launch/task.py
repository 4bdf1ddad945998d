"""Describes what a run is to solve: its environment, or else its log."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, TensorSpec
from torchrl.envs import EnvBase

from modularl_td3.columns import Key
from modularl_td3.datasets import fitting
from modularl_td3.datasets.loading import Log
from modularl_td3.devices import resolve_device
from modularl_td3.envs.gym.adapter import GymnasiumAdapter
from modularl_td3.envs.make import EnvSource, bind_env, make_env
from modularl_td3.envs.simulators.adapter import SimulatorEnv
from modularl_td3.errors import InputError
from modularl_td3.generators import seed_everything
from modularl_td3.internals.torchrl import info_entries
from modularl_td3.launch.plant import is_for_a_plant
from modularl_td3.launch.resolve import is_offline
from modularl_td3.modules.architecture import Architecture
from modularl_td3.recipes.base import Recipe
from modularl_td3.recipes.off_policy import OffPolicyRecipe
from modularl_td3.replay.steps import DONE, REWARD, TERMINATED, TRUNCATED
from modularl_td3.settings.declaration import values_of
from modularl_td3.settings.network import NetworkSettings
from modularl_td3.warm_start.pretrained import Pretrained


@dataclass(frozen=True)
class Task:
    spaces: Architecture  # with none of the run's settings
    action_spec: TensorSpec  # of one environment, on the CPU
    device: torch.device
    source: EnvSource | None
    env: EnvBase | None
    num_envs: int  # that collect

    def architecture(self, settings: NetworkSettings) -> Architecture:
        given = {k: v for k, v in values_of(settings, NetworkSettings).items() if v is not None}
        return replace(self.spaces, **given)

    def transition(self, architecture: Architecture) -> TensorDict:
        """Return one transition of zeros, with the entries that every replay keeps."""
        entries = (*architecture.observations, *architecture.kept)
        state: dict[Key, Any] = {entry.key: entry.zeros() for entry in entries}
        flags = dict.fromkeys((DONE, TERMINATED, TRUNCATED), torch.zeros(1, dtype=torch.bool))
        action = self.action_spec.zero()
        return TensorDict(state | {"action": action, "next": state, REWARD: torch.zeros(1)} | flags)


def describe(
    recipe: Recipe, pretrained: Pretrained | None, saved: dict[str, Any] | None, cleanup: ExitStack
) -> tuple[Task, Log | None]:
    """Open the environment until `cleanup` ends, and read the data set unless the run is saved."""

    def read(spaces: Architecture | None) -> Log | None:
        if isinstance(recipe, OffPolicyRecipe) and recipe.dataset is not None and saved is None:
            return fitting.read_dataset(recipe, spaces)
        return None

    device, earlier = resolve_device(recipe.device), pretrained.architecture if pretrained else None
    earlier = earlier if saved is None else Architecture.from_json(saved["architecture"])
    if recipe.env is not None:
        source = bind_env(recipe.env, recipe.env_kwargs)
        env = _opened(recipe, source, device, cleanup)
        seed_everything(recipe.seed)  # the env may have seeded them as it was built
        spec = env.full_action_spec["action"][0].to("cpu")
        spaces = Architecture.from_env(
            env, actor_keys=recipe.actor_keys, critic_keys=recipe.critic_keys
        )
        if earlier is not None:  # its weights are for what it observed, and how it scaled that
            keys = [entry.key for entry in earlier.observations]
            if {*keys} & info_entries(env) and {*keys} <= {*env.observation_keys}:
                spaces = replace(Architecture.from_env(env, actor_keys=keys), actor_keys=None)
            spaces = replace(spaces, pixel_ranges=earlier.pixel_ranges)
        count = max(recipe.num_envs or 1, env.batch_size[0] * (recipe.workers or 1))
        task = Task(spaces, spec, device, source, env, 1 if is_offline(recipe) else count)
        return task, read(spaces)
    if (log := read(None)) is None:
        assert earlier is not None
        spaces = earlier
    else:
        spaces = fitting.spaces_in(log, discrete=recipe.discrete, earlier=earlier)
        spaces = replace(spaces, pixel_ranges=(earlier or spaces).pixel_ranges)
    return Task(spaces, _action_spec(spaces), device, None, None, 1), log


def require_bounded_actions(env: SimulatorEnv) -> None:
    spec = env.full_action_spec["action"]
    if spec.dtype.is_floating_point and not (spec.high - spec.low).isfinite().all():
        raise InputError(
            "The simulator's actions have no bounds, but the actor needs them. Set action_limit "
            "(--action-limit) to the largest useful action, such as 1."
        )


def _opened(recipe: Recipe, source: EnvSource, device: torch.device, cleanup: ExitStack) -> EnvBase:
    drops = isinstance(recipe, OffPolicyRecipe) and recipe.drop_time_outs
    if drops and recipe.workers:
        raise InputError("drop_time_outs is for a simulator in this process. Set workers to 0.")
    # Workers build their own environments. This one then only shows its specs.
    size, where = (1, "cpu") if recipe.workers else (recipe.num_envs or 1, device)
    backend = recipe.backend
    # An offline run's env is the one that evaluates, which spares it starting a GPU simulator.
    if not callable(source) and (
        is_offline(recipe) or (is_for_a_plant(recipe) and backend == "auto")
    ):
        backend = "gymnasium"
    env = make_env(
        source,
        num_envs=size,
        device=where,
        backend=backend,
        seed=recipe.seed,
        drop_time_outs=drops,
        action_limit=recipe.action_limit,
    )
    cleanup.push(partial(_close, env))
    if isinstance(env, GymnasiumAdapter):
        env.set_seed(recipe.seed * size)  # rows count up from it; runs must share none
    if isinstance(env, SimulatorEnv):
        env.marks_time_outs = False  # replay leaves them out, and a NaN would stop the run
        require_bounded_actions(env)
    return env


def _close(env: EnvBase, fault: type[BaseException] | None, *_: Any) -> None:
    """After a lost connection, closing may fail too. The first fault is the one to show."""
    with suppress(*[Exception] * bool(fault)):
        env.close(raise_if_closed=False)


def _action_spec(spaces: Architecture) -> TensorSpec:
    if spaces.num_actions:
        return Categorical(spaces.num_actions)
    bounds = torch.tensor([spaces.action_low, spaces.action_high])
    return Bounded(*bounds.reshape(2, *spaces.action_shape), spaces.action_shape)
