"""Reads what `init_from` names: a run's folder, a policy file or a Stable-Baselines3 model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import dotted
from modularl_td3.modules.images import is_image
from modularl_td3.paths import user_path
from modularl_td3.policies.loading import KINDS
from modularl_td3.policies.policy_file import read_policy
from modularl_td3.policies.stable_baselines import (
    SB3Model,
    is_sb3_model,
    read_sb3,
    refuse_statistics,
)
from modularl_td3.settings.declaration import settings_of, values_of
from modularl_td3.settings.import_names import short_name
from modularl_td3.settings.network import NetworkSettings
from modularl_td3.storage import versions
from modularl_td3.storage.checkpoints import Checkpoints
from modularl_td3.storage.folder import RunFolder
from modularl_td3.storage.settings_file import read_settings

Weights = dict[str, Tensor]

# What a folder's settings say of the networks, beyond its policy's architecture.
FURTHER_SETTINGS = ("actor", "critic", "critic_hidden_sizes", "critic_keys")


@dataclass(frozen=True)
class Pretrained:
    """A trained actor, and whatever else was learned beside it."""

    source: str
    architecture: Architecture
    actor: str  # the name of the function that built it
    weights: Weights
    further_settings: dict[str, Any] = field(default_factory=dict)
    critics: Weights = field(default_factory=dict)  # named as in a loss's state_dict
    learned_buffers: list[str] = field(default_factory=list)
    sample: list[float] | None = None  # of its actions, if a user's function built it
    critic: str | None = None  # the name of a user's function that built its critics
    columns: Any = None  # of the log that it learned from

    @classmethod
    def read(cls, source: str, vec_normalize: str | None, *, with_critics: bool) -> Self:
        path = user_path(source)
        if not path.is_dir() and is_sb3_model(path):
            return cls._from_sb3(source, read_sb3(path, vec_normalize))
        refuse_statistics(path, vec_normalize)
        if not path.exists():
            raise InputError(
                f"init_from is {source}, which does not exist. Give a run's folder, a policy file "
                "or a Stable-Baselines3 model.zip."
            )
        folder = RunFolder.open(path) if path.is_dir() else None
        details, weights = read_policy(folder.policy if folder else path)
        actor = details.get("actor") or short_name(KINDS[details["kind"]])
        its_run = RunFolder.of_policy(path)
        earlier = cls(
            source,
            Architecture.from_json(details["architecture"]),
            actor,
            weights,
            sample=details.get("sample"),
            columns=its_run and its_run.dataset_columns(),
        )
        if folder is None:
            return earlier
        saved = read_settings(folder.settings)
        further = {name: saved[name] for name in FURTHER_SETTINGS if name in saved}
        importable = {name: v for name, v in further.items() if not str(v).startswith("<")}
        learned = _learned_beside_the_actor(folder) if with_critics else {}
        return replace(earlier, further_settings=importable, critic=saved.get("critic"), **learned)

    @classmethod
    def _from_sb3(cls, source: str, model: SB3Model) -> Self:
        widths, further = model.critic_architecture.hidden_sizes, {}
        if widths != model.architecture.hidden_sizes:
            further["critic_hidden_sizes"] = widths
        critics = {
            f"qvalue_network_params.{name}": torch.stack([one[name] for one in model.critics])
            for name in model.critics[0]
        }
        actor = short_name(KINDS["actor"])
        return cls(source, model.architecture, actor, dict(model.actor), further, critics)

    def adopted_settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return what replaces the preset. A given setting must agree with the actor's shape."""
        own = self.architecture
        shape = values_of(own, NetworkSettings)
        for name in "actor_keys", "critic_keys", *own.unused_image_settings():
            del shape[name]
        if not any(map(is_image, own.observed)):
            del shape["flat_images"]
        known = settings_of(NetworkSettings)
        needs = {name: known[name].rule.needs for name in shape}
        shape = {name: v for name, v in shape.items() if not needs[name] or shape[needs[name][0]]}
        for name, value in shape.items():
            if given.get(name, value) != value:
                raise InputError(
                    f"{name} is {given[name]}, but the policy of {self.source} has {value}. Leave "
                    f"{name} out, as init_from brings it along."
                )
        keys = {"actor_keys": tuple(map(dotted, own.actor_keys))} if own.actor_keys else {}
        return self.further_settings | shape | keys


def _learned_beside_the_actor(folder: RunFolder) -> dict[str, Any]:
    """A folder that was passed on without its checkpoints has only the actor."""
    checkpoints = Checkpoints(folder.checkpoints)
    if not checkpoints.steps():
        return {}
    algorithm = checkpoints.load_loop()["algorithm"]
    state = algorithm["learner"]
    state = versions.upgrade("learner", state, state["format_version"], source=folder.path)
    entries = state["modules"].items()
    critics = {
        name.removeprefix("loss."): value
        for name, value in entries
        if name.startswith("loss.") and isinstance(value, Tensor)
    }
    return {"critics": critics, "learned_buffers": algorithm.get("learned_buffers", [])}
