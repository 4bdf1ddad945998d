"""Tries a user's recipe and parts on made-up transitions, before the run has a folder."""

import inspect
import re
import traceback
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torchrl.envs import ExplorationType, set_exploration_type

from modularl_td3.errors import InputError
from modularl_td3.launch.earlier import adopted_settings
from modularl_td3.launch.inspection import Inspection, made_up
from modularl_td3.launch.resolve import (
    Values,
    applied,
    as_text,
    defaults_of,
    given_parts,
    parts_of,
    preset_of,
    with_parts_imported,
)
from modularl_td3.modules.architecture import Architecture
from modularl_td3.recipes.base import Recipe
from modularl_td3.recipes.catalog import RECIPES
from modularl_td3.recipes.logged_data import LoggedDataRecipe
from modularl_td3.recipes.run_settings import RunSettings
from modularl_td3.recipes.spaces import ARCHITECTURE_FIELDS, Spaces
from modularl_td3.settings.declaration import settings_of
from modularl_td3.settings.import_names import import_named, short_name
from modularl_td3.suggestions import suggest
from modularl_td3.training.generators import generators_kept
from modularl_td3.training.records import require_own_names

WRONG_ARGUMENTS = re.compile(r"unexpected keyword|positional argument|multiple values|missing \d+")
FEATURES = ("activation", "layer_norm", "dense", "normalize", "history")
READ_BY_THE_RUN = {
    *settings_of(RunSettings),
    *settings_of(LoggedDataRecipe).keys() - settings_of(Recipe).keys(),
    *ARCHITECTURE_FIELDS,
    "anchor_updates",
}

Originals = dict[torch.Tensor, torch.Tensor]  # each tensor's values before any trial


def tried(recipe: Recipe, spaces: Spaces) -> Recipe:
    """Return the recipe without those values of its preset that its networks ignore."""
    if recipe.recipe in RECIPES and not given_parts(recipe):
        return recipe  # this package's tests have tried it
    originals: Originals = {}
    try:
        with generators_kept(), warnings.catch_warnings(action="ignore"):  # the real run warns
            trial = Trial(recipe, spaces, originals)
            trial.learn()
            trial.require_resumable()
            ignoring = {name: trial.networks_ignoring(name) for name in _network_settings(recipe)}
    finally:
        for tensor, values in originals.items():  # a part may hold a module of the user's
            tensor.data.copy_(values)
    _require_parts_called(recipe, trial)
    _warn_of_unread(recipe, trial)
    return _without_ignored(recipe, trial, ignoring)


class Trial:
    """Assembles a small copy of a run, and notes what the recipe does with its settings."""

    def __init__(self, recipe: Recipe, spaces: Spaces, originals: Originals) -> None:
        self._originals = originals
        self.recipe, self.spaces = recipe.for_trial(), spaces.sized_by(recipe)
        self.read: set[str] = set()
        self.called: set[str] = set()
        self.networks: dict[str, tuple[Architecture, str]] = {}  # what each got, and what came out
        parts = parts_of(with_parts_imported(recipe))
        checked: Values = {name: self._checked(name, part) for name, part in parts.items()}
        watched = _noting_reads(replace(self.recipe, **checked), self.read)
        watched.derived(recipe.num_envs or 1)
        self.algorithm = watched.assemble(self.spaces)
        self._remember(self.algorithm.learner.loss)

    def title(self, part: str) -> str:
        return f"the {part} {short_name(getattr(self.recipe, part))}"

    def learn(self) -> None:
        algorithm, device = self.algorithm, self.spaces.device
        trained = {weight.data_ptr() for weight in algorithm.learner.loss.parameters()}
        if not any(weight.data_ptr() in trained for weight in algorithm.network.parameters()):
            raise InputError(
                f"The loss of {self.recipe.recipe} holds no weight of the actor, which would never "
                "learn. Build it from the actor that it is given."
            )
        batch = made_up(self.spaces.transition(), self.recipe.batch_size).to(device)
        batch["is_init"] = torch.ones_like(batch["next", "done"])
        try:
            with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
                batch = algorithm.acting_policy.to(device)(batch)
            metrics = algorithm.rehearse(batch.unsqueeze(1).refine_names(None, "time"))
        except InputError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = [frame for frame in frames if "site-packages" not in frame.filename] or frames
            raise InputError(
                f"A trial update of {self.recipe.recipe}, on made-up transitions, failed in "
                f"{last[-1].filename}, line {last[-1].lineno}. {type(error).__name__}: {error}"
            ) from error
        require_own_names(metrics, algorithm)

    def require_resumable(self) -> None:
        """Call it after `learn`, which may have added to the state."""
        fresh = Trial(self.recipe, self.spaces, self._originals).algorithm.learner
        try:
            fresh.load_state_dict(self.algorithm.learner.state_dict())
        except RuntimeError as error:
            raise InputError(
                "The run could not be resumed, as learning changes which weights and buffers there "
                f"are. Create them all in __init__. {error}"
            ) from error

    def networks_ignoring(self, name: str) -> list[str]:
        """Return the networks that are built the same without a setting that reaches them."""
        default = defaults_of(type(self.recipe) if name in _changed(self.recipe) else Recipe)[name]
        try:
            without = Trial(
                replace(self.recipe, **{name: default}), self.spaces, self._originals
            ).networks
        except Exception:  # they cannot do without it
            return []
        same = [part for part, (_, seen) in self.networks.items() if without[part][1] == seen]
        if len(same) == len(self.networks):
            return same
        return [part for part in same if without[part][0] != self.networks[part][0]]

    def _remember(self, part: object) -> None:
        if isinstance(part, torch.nn.Module):
            for tensor in (*part.parameters(), *part.buffers()):
                if tensor not in self._originals and not torch.nn.parameter.is_lazy(tensor):
                    self._originals[tensor] = tensor.detach().clone()

    def _wrong_arguments(self, name: str, part: Any, given: list[str], error: str) -> str:
        recipe, function = self.recipe.recipe, getattr(part, "func", part)
        for bound in getattr(part, "keywords", ()):
            if f"unexpected keyword argument {bound!r}" in error:
                fix = suggest(bound, inspect.signature(function).parameters) or "Leave it out."
                return f"{recipe} cannot build {self.title(name)}, which takes no {bound!r}. {fix}"
        fix = "Let it take those, and bind others as in module:name(weight=0.1)."
        default = defaults_of(type(self.recipe))[name]
        own = import_named(name, default) if isinstance(default, str) else default
        if isinstance(own, type) and isinstance(function, type) and not issubclass(function, own):
            fix += f" Or subclass {own.__name__}, the {name} of {recipe}."
        return f"{recipe} calls {self.title(name)} with ({', '.join(given)}), but {error}. {fix}"

    def _checked(self, name: str, part: Callable[..., Any]) -> Callable[..., Any]:
        writes = settings_of(type(self.recipe))[name].rule.writes
        fixed = getattr(part, "keywords", {})

        def build(*arguments: Any, **options: Any) -> Any:
            torch.manual_seed(0)
            try:
                return part(*arguments, **options)
            except TypeError as error:
                if not WRONG_ARGUMENTS.search(str(error)):
                    raise
                given = [type(one).__name__ for one in arguments] + [f"{k}=" for k in options]
                raise InputError(self._wrong_arguments(name, part, given, str(error))) from error

        def checked(*arguments: Any, **options: Any) -> Any:
            if overridden := sorted(fixed.keys() & options.keys()):
                raise InputError(
                    f"{self.title(name)} binds {overridden[0]}, which {self.recipe.recipe} passes "
                    "itself. Leave it out there, and use the recipe's setting."
                )
            built = build(*arguments, **options)
            self._remember(built)
            if writes and name not in self.called:
                inspection = Inspection(
                    name, self.title(name), writes, arguments[0], self.spaces, fixed | options
                )
                self.networks[name] = (
                    arguments[0],
                    inspection.run(build(*arguments, **options), built),
                )
            self.called.add(name)
            return built

        checked.keywords = fixed  # type: ignore[attr-defined]
        return checked


def _noting_reads(recipe: Recipe, read: set[str]) -> Recipe:
    def note(self: Recipe, name: str) -> Any:
        read.add(name)
        return object.__getattribute__(self, name)

    return type(type(recipe).__name__, (type(recipe),), {"__getattribute__": note})(**vars(recipe))


def _changed(recipe: Recipe) -> list[str]:
    defaults = defaults_of(type(recipe))
    return [name for name, value in applied(recipe).items() if value != defaults[name]]


def _is_chosen(recipe: Recipe, name: str) -> bool:
    """Whether the value is neither a preset's, nor adopted from `init_from`, nor derived."""
    preset = preset_of(type(recipe), recipe.env, recipe.device) if recipe.preset else {}
    adopted = adopted_settings(recipe.init_from, type(recipe), {}) if recipe.init_from else {}
    own = recipe.derived(recipe.num_envs or 1) | preset | adopted
    known = settings_of(type(recipe))[name]
    return name not in own or known.convert(own[name]) != getattr(recipe, name)


def _network_settings(recipe: Recipe) -> list[str]:
    """Return those that were changed, and the features that the recipe itself turns on."""
    names = [*_changed(recipe), *(f for f in FEATURES if getattr(recipe, f) != getattr(Recipe, f))]
    return [
        name
        for name in dict.fromkeys(names)
        # What is off cannot be ignored. An inspection checks the keys.
        if name.removeprefix("critic_") in ARCHITECTURE_FIELDS
        and getattr(recipe, name)
        and not name.endswith("_keys")
    ]


def _require_parts_called(recipe: Recipe, trial: Trial) -> None:
    needed = {name: name for name in given_parts(recipe)}
    needed |= {"critic_keys": "critic"} if recipe.critic_keys else {}
    for name, part in needed.items():
        if part not in trial.called:
            raise InputError(
                f"{name} has no effect, as {recipe.recipe} never calls self.{part}. Leave it out."
            )


def _warn_of_unread(recipe: Recipe, trial: Trial) -> None:
    """No refusal, since a recipe may read a setting only later, as in a schedule."""
    read = trial.read | READ_BY_THE_RUN
    for name in _changed(trial.recipe):
        if name not in read and _is_chosen(recipe, name):
            warnings.warn(
                f"{name} seems to have no effect: {recipe.recipe} has not read it.", stacklevel=1
            )


def _without_ignored(recipe: Recipe, trial: Trial, ignoring: dict[str, list[str]]) -> Recipe:
    unused = [name for name, parts in ignoring.items() if len(parts) == len(trial.networks)]
    for name, parts in ignoring.items():
        if parts and _is_chosen(recipe, name):
            fault = f"{name} is {as_text(getattr(recipe, name))}, but has no effect on "
            fault += " or ".join(map(trial.title, parts))
            if name in unused and name in _changed(recipe):
                field = name.removeprefix("critic_")
                raise InputError(f"{fault}. Leave it out, or use architecture.{field} there.")
            warnings.warn(f"{fault}.", stacklevel=1)
    defaults = defaults_of(type(recipe))
    return replace(recipe, **{name: defaults[name] for name in unused})
