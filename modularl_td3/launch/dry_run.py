"""Tries a user's recipe and parts on made-up transitions, before the run has a folder."""

import inspect
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from modularl_td3.collectors.acting import Acting
from modularl_td3.columns import flat
from modularl_td3.console import muted
from modularl_td3.errors import InputError
from modularl_td3.generators import generators_kept
from modularl_td3.launch.build import Built, Logged, build
from modularl_td3.launch.inspection import Inspection, made_up
from modularl_td3.launch.resolve import given_parts, with_parts
from modularl_td3.launch.task import Task
from modularl_td3.modules.architecture import Architecture
from modularl_td3.recipes.base import Recipe
from modularl_td3.recipes.catalog import RECIPES
from modularl_td3.recipes.off_policy import OffPolicyRecipe
from modularl_td3.settings.declaration import settings_of
from modularl_td3.settings.import_names import short_name
from modularl_td3.suggestions import suggest
from modularl_td3.training.algorithms import Replaying, by_column
from modularl_td3.training.records import require_own_names

UPDATES = 4  # enough for the usual delays


def dry_run(recipe: Recipe, task: Task, architecture: Architecture) -> None:
    """Check keys and shapes, a few updates, and that their result could be resumed."""
    if recipe.recipe in RECIPES and not given_parts(recipe):
        return  # this package's tests have tried it
    small, rows = replace(recipe, compile=False, init_from=None), Logged(rows=recipe.batch_size)
    if isinstance(small, OffPolicyRecipe):
        small = replace(small, buffer_size=0, success_predicate=None, hindsight=0)
    called: set[str] = set()
    small = with_parts(small, lambda name, part: _Checked(recipe, name, part, task, called))
    # The real run gives the warnings.
    with generators_kept(), muted(), warnings.catch_warnings(action="ignore"):
        tried, fresh = (build(small, task, architecture, rows, None) for _ in range(2))
        with _left_as_it_was(tried.algorithm.learner.loss):
            _learn(recipe, task, tried)
            try:
                fresh.algorithm.learner.load_state_dict(tried.algorithm.learner.state_dict())
            except RuntimeError as error:
                raise InputError(
                    "The run could not be resumed, as learning changes which weights and buffers "
                    f"there are. Create them all in __init__. {error}"
                ) from error
    needed = {name: name for name in given_parts(recipe)}
    for name, part in (needed | ({"critic_keys": "critic"} if recipe.critic_keys else {})).items():
        if part not in called:
            raise InputError(
                f"{name} has no effect, as {recipe.recipe} never calls self.{part}. Leave it out."
            )


class _Checked:
    """Calls one of a recipe's parts, and inspects the first network that it builds."""

    def __init__(self, recipe: Recipe, name: str, part: Any, task: Task, called: set[str]) -> None:
        self._recipe, self._name, self._part = recipe.recipe, name, part
        self._task, self._called = task, called
        self._writes = settings_of(type(recipe))[name].rule.writes
        self._title = f"the {name} {short_name(part)}"
        self.keywords = getattr(part, "keywords", {})  # as a partial has them

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if twice := sorted(self.keywords.keys() & options.keys()):
            raise InputError(
                f"{self._title} binds {twice[0]}, which {self._recipe} passes itself. Leave it out "
                "there, and use the recipe's setting."
            )
        try:
            built = self._part(*arguments, **options)
        except TypeError as error:
            given = [type(one).__name__ for one in arguments] + [f"{name}=" for name in options]
            known = inspect.signature(getattr(self._part, "func", self._part)).parameters
            slips = "".join(suggest(name, known) for name in self.keywords if name not in known)
            raise InputError(
                f"{self._recipe} calls {self._title} with ({', '.join(given)}), but {error}. "
                + (slips or f"Let it take those, as the {self._name} of {self._recipe} does.")
            ) from error
        if self._writes and self._name not in self._called:
            outputs = (self.keywords | options).get("outputs", 1)
            inspection = Inspection(self._name, self._title, self._writes, arguments[0], self._task)
            inspection.run(built, self._part(*arguments, **options), outputs)
        self._called.add(self._name)
        return built


def _learn(recipe: Recipe, task: Task, built: Built) -> None:
    algorithm = built.algorithm
    trained = {weight.data_ptr() for weight in algorithm.learner.loss.parameters()}
    if not any(weight.data_ptr() in trained for weight in algorithm.network.parameters()):
        raise InputError(
            f"The loss of {recipe.recipe} holds no weight of the actor, which would never learn. "
            "Build it from the actor that it is given."
        )
    batch = made_up(task.transition(algorithm.architecture), recipe.batch_size).to(task.device)
    batch["is_init"] = torch.ones_like(batch["next", "done"])
    try:
        batch.update(Acting(built.policy, batch.batch_size)(flat(batch.exclude("next"))))
        batch = batch.unsqueeze(0).refine_names(None, "time")
        if isinstance(algorithm, Replaying) and isinstance(recipe, OffPolicyRecipe):
            for name in recipe.info_keys or ():
                batch["next", "info", name] = torch.zeros_like(batch["next", "reward"])
            algorithm.replay.store(batch)
            algorithm.replay.cut(1)
            metrics = algorithm.learner.learn(algorithm.replay.main, UPDATES)
        else:
            metrics = algorithm.learner.learn_from_rollout(batch)
    except InputError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = [frame for frame in frames if "site-packages" not in frame.filename] or frames
        raise InputError(
            f"A trial update of {recipe.recipe}, on made-up transitions, failed in "
            f"{last[-1].filename}, line {last[-1].lineno}. {type(error).__name__}: {error}"
        ) from error
    require_own_names(by_column(metrics), algorithm)


@contextmanager
def _left_as_it_was(loss: nn.Module) -> Iterator[None]:
    """A part may hold a module of the user's, which the real run will hold too."""
    tensors = [t for t in (*loss.parameters(), *loss.buffers()) if not nn.parameter.is_lazy(t)]
    before = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, values in zip(tensors, before, strict=True):
            tensor.data.copy_(values)
