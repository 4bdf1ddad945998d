"""Builds the algorithm, and the policy that collects for it, from frozen settings."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch import nn

from modularl_td3.collectors.acting import hidden_keys
from modularl_td3.datasets import fitting
from modularl_td3.datasets.batches import hold_out, standardise
from modularl_td3.datasets.loading import Log
from modularl_td3.datasets.summary import LogSummary, value_range
from modularl_td3.errors import InputError
from modularl_td3.launch.plant import plant_of
from modularl_td3.launch.replay import as_replayed, fill, make_replay
from modularl_td3.launch.resolve import is_offline, with_parts
from modularl_td3.launch.task import Task
from modularl_td3.learners.keepers import PolicyKeeper
from modularl_td3.learners.learner import Learner
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.exploration import RandomWarmup
from modularl_td3.modules.history import HistoryWindow
from modularl_td3.modules.recurrent import Memory
from modularl_td3.objectives.support.functional import layers_of
from modularl_td3.policies.discrete import offsets_of
from modularl_td3.policies.loading import state_entries
from modularl_td3.recipes.base import Recipe
from modularl_td3.recipes.off_policy import OffPolicyRecipe
from modularl_td3.replay.steps import REWARD
from modularl_td3.training.algorithms import Algorithm, Offline, OffPolicy, OnPolicy
from modularl_td3.warm_start import weights
from modularl_td3.warm_start.anchor import Anchor
from modularl_td3.warm_start.pretrained import Pretrained

SUCCESS_PATIENCE = 20_000


@dataclass(frozen=True)
class Logged:
    """The rows that replay starts with. A resumed run has them in its checkpoint."""

    parts: list[TensorDictBase] = field(default_factory=list)
    rows: int = 0
    summary: LogSummary | None = None
    checksums: tuple[int, ...] = ()


@dataclass(frozen=True)
class Built:
    algorithm: Algorithm
    policy: TensorDictSequential  # that collects
    window: HistoryWindow | None


def logged_rows(
    recipe: Recipe, task: Task, architecture: Architecture, log: Log | None, saved: Any
) -> Logged:
    if not isinstance(recipe, OffPolicyRecipe):
        return Logged()
    if saved is not None:
        summary = LogSummary(**saved["log"]) if "log" in saved else None
        if summary:
            of_env = None if task.env is None else task.spaces
            fitting.warn_if_changed(recipe, of_env, summary.checksum)
        return Logged([], saved["logged_rows"], summary)
    fitted = partial(fitting.fitted, spaces=architecture, info_keys=recipe.info_keys or ())
    parts, summary = [], None
    if log is not None:
        rows = fitted(log)
        kept, held = hold_out(rows, recipe.offline * (recipe.held_out or 0), recipe.seed)
        values = value_range(rows[REWARD], recipe.gamma)
        held_out = as_replayed(held, recipe, task, architecture)
        parts, summary = [kept], LogSummary(fitting.checksum(log), values, held_out)
    checksums = [summary.checksum] if summary else []
    if recipe.prefill is not None:
        parts.append(fitted(log := fitting.read_prefill(recipe, task.spaces)))
        checksums.append(fitting.checksum(log))
    return Logged(parts, sum(map(len, parts)), summary, tuple(checksums))


def build(
    recipe: Recipe,
    task: Task,
    architecture: Architecture,
    logged: Logged,
    pretrained: Pretrained | None,
) -> Built:
    recipe = with_parts(recipe)
    network, learner = _network_and_learner(recipe, task, architecture, logged, pretrained)
    window = HistoryWindow(architecture) if architecture.kept else None
    shared: dict[str, Any] = {"actor": recipe.actor, "architecture": architecture}
    shared |= {"offsets": offsets_of(task.env), "network": network, "learner": learner}

    if not isinstance(recipe, OffPolicyRecipe):
        if not hasattr(learner, "learn_from_rollout") or hidden_keys(network):
            raise InputError(
                f"{recipe.recipe} needs a learner with learn_from_rollout(batch), and an actor "
                "that is not recurrent. To learn from a replay buffer, subclass OffPolicyRecipe."
            )
        shared |= {
            "keeper": PolicyKeeper(network),
            "anchor": _anchor(recipe, network, architecture),
        }
        return Built(OnPolicy(**shared), _in_turn(task, window, network), window)

    # The critics' own memory runs too, so that replay has the states that sequences start from.
    own, layers = set(network.modules()), dict.fromkeys(layers_of(learner.loss))
    deciding: list[Any]
    deciding = [*(one for one in layers if type(one) is Memory and one not in own), network]
    inputs = (*architecture.observations, *architecture.kept)
    states = state_entries(TensorDictSequential(*deciding), inputs)
    capacity = logged.rows + (0 if recipe.offline else recipe.buffer_size or 0)
    replay = make_replay(recipe, task, architecture, states, capacity)
    for part in logged.parts:
        fill(replay, part, architecture)
    shared |= {"replay": replay, "logged_rows": logged.rows, "log": logged.summary}
    shared |= {"pruner": recipe.make_pruner(learner), "keeper": recipe.make_keeper(network)}
    shared["anchor"] = _anchor(recipe, network, architecture)
    if recipe.offline:
        return Built(Offline(**shared), _in_turn(task, window, network), window)

    steps, patience = recipe.warmup_steps or 0, min(SUCCESS_PATIENCE, math.ceil(recipe.steps / 2))
    noise = recipe.make_exploration(task.action_spec)
    # An inherited policy acts during the warm-up, in place of random actions.
    warmup = RandomWarmup(task.action_spec, steps=0 if recipe.init_from else steps)
    shared |= {"imitates": recipe.controller is not None, "compile": recipe.compile}
    shared["first_own_row"] = len(replay.main)
    algorithm = OffPolicy(**shared, warmup_steps=steps, success_patience=patience)
    return Built(algorithm, _in_turn(task, window, *deciding, noise, warmup), window)


def _network_and_learner(
    recipe: Recipe,
    task: Task,
    architecture: Architecture,
    logged: Logged,
    pretrained: Pretrained | None,
) -> tuple[nn.Module, Learner]:
    network, critic = recipe.actor(architecture), recipe.critic
    if pretrained:
        weights.load_actor(pretrained, recipe.actor, network)
    if is_offline(recipe) and logged.parts:
        prepare = partial(standardise, logged.parts[0], architecture)
        if not pretrained:
            prepare(network)
        if recipe.critic is not None:  # as each is built, so that a loss's copies of it agree
            recipe = replace(recipe, critic=partial(_prepared, recipe.critic, prepare))
    if architecture.recurrent and not hidden_keys(network):
        raise InputError(
            f"recurrent is {architecture.recurrent}, but the actor of {recipe.recipe} writes no "
            "state under 'next'. Give it a GRUModule or an LSTMModule, or leave recurrent out."
        )
    if hidden_keys(network) and not architecture.recurrent:  # the critics then need a memory too
        architecture = replace(architecture, recurrent="gru")
    learner = recipe.make_learner(network.to(task.device), architecture, task.action_spec)
    if not isinstance(learner, Learner):
        raise InputError(
            f"make_learner of {recipe.recipe} returned a {type(learner).__name__}. "
            "Return a Learner, as in Learner(loss)."
        )
    if pretrained:
        weights.load_critics(pretrained, learner.loss, network, architecture, critic)
    return network, learner


def _prepared(make: Any, prepare: Any, *arguments: Any, **options: Any) -> nn.Module:
    prepare(network := make(*arguments, **options))
    return network


def _anchor(recipe: Recipe, network: nn.Module, spaces: Architecture) -> Anchor | None:
    updates = recipe.anchor_updates if recipe.init_from or plant_of(recipe).controller else 0
    return Anchor(network, spaces, updates=updates) if updates else None


def _in_turn(task: Task, *modules: nn.Module | None) -> TensorDictSequential:
    return TensorDictSequential(*(one for one in modules if one is not None)).to(task.device)
