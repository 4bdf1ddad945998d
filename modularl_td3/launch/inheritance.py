"""What a run starts from besides its seed: logged data and earlier networks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from modularl_td3.launch import datasets, warm_start
from modularl_td3.launch.earlier import Earlier
from modularl_td3.launch.logged_rows import LoggedRows
from modularl_td3.launch.resolve import with_parts_imported
from modularl_td3.modules.architecture import Architecture
from modularl_td3.policies.discrete import offsets_of
from modularl_td3.recipes.logged_data import is_offline
from modularl_td3.recipes.spaces import Spaces
from modularl_td3.replay.logged.loading import Log
from modularl_td3.training.algorithms import Algorithm, OffPolicy
from modularl_td3.training.offline import LogSummary


class Inheritance:
    """A resumed run needs neither source, since `saved`, its algorithm's state, has all of them."""

    def __init__(self, recipe: Any, saved: dict[str, Any] | None) -> None:
        self._saved = saved
        self._log: Log | None = None
        self._earlier: Earlier | None = None
        if recipe.init_from and saved is None:
            self._earlier = Earlier.read(recipe.init_from, with_critics=True)

    def spaces_without_an_env(self, recipe: Any, device: torch.device) -> Spaces:
        if self._saved is not None:
            architecture = Architecture.from_json(self._saved["architecture"])
        else:
            self._log = datasets.read_dataset(recipe, None)
            earlier = self._earlier.architecture if self._earlier else None
            architecture = datasets.spaces_in(self._log, discrete=recipe.discrete, earlier=earlier)
        return Spaces.without_env(architecture, recipe, device)

    def require_fitting(self, spaces: Spaces) -> None:
        if self._earlier:
            warm_start.require_same_spaces(self._earlier, spaces.architecture)

    def assemble(self, recipe: Any, spaces: Spaces) -> Algorithm:
        """Return the recipe's algorithm, with the networks and the rows that it starts from."""
        recipe = with_parts_imported(recipe)
        rows, summary = self._logged(recipe, spaces)
        changes: dict[str, Any] = {}
        if summary:  # buffer_size counts collected transitions
            changes["buffer_size"] = summary.rows + (0 if recipe.offline else recipe.buffer_size)
        # As the networks are built, so that the copies which a loss makes of them agree.
        standardise = [rows.standardise] if rows and recipe.offline else []
        if standardise and recipe.critic:
            changes["critic"] = _followed_by(recipe.critic, *standardise)
        if earlier := self._earlier:
            changes["actor"] = _followed_by(
                recipe.actor, lambda network: warm_start.load_actor(earlier, recipe, network)
            )
        elif standardise:
            changes["actor"] = _followed_by(recipe.actor, *standardise)
        algorithm = replace(recipe, **changes).assemble(spaces)
        algorithm.actor, algorithm.offsets = recipe.actor, offsets_of(spaces.env)

        if earlier:
            warm_start.load_critics(earlier, algorithm)
        if recipe.init_from:
            warm_start.ease_in(recipe, algorithm)
        if isinstance(algorithm, OffPolicy):
            algorithm.offline, algorithm.log = is_offline(recipe), summary
            if rows:
                rows.store(algorithm, spaces.device)
        return algorithm

    def _logged(self, recipe: Any, spaces: Spaces) -> tuple[LoggedRows | None, LogSummary | None]:
        if not vars(recipe).get("dataset"):
            return None, None
        of_env = None if spaces.env is None else spaces.architecture
        if self._saved is not None:
            summary = LogSummary(**self._saved["log"])
            datasets.warn_if_changed(recipe, of_env, summary.checksum)
            return None, summary
        log = self._log or datasets.read_dataset(recipe, of_env)
        rows = LoggedRows.of(log, recipe, spaces.architecture)
        return rows, rows.summary


def _followed_by(build: Callable[..., Any], prepare: Callable[[nn.Module], None]) -> Callable:
    def built(*arguments: Any, **options: Any) -> nn.Module:
        prepare(network := build(*arguments, **options))
        return network

    return built
