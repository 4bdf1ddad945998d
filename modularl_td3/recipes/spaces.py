"""What the wiring needs to know of the environment."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, TensorSpec
from torchrl.envs import EnvBase

from modularl_td3.columns import Key
from modularl_td3.modules.architecture import Architecture
from modularl_td3.recipes.base import Recipe
from modularl_td3.recipes.images import refuse_unused_image_settings
from modularl_td3.replay.steps import DONE, REWARD, TERMINATED, TRUNCATED

ARCHITECTURE_FIELDS = frozenset(field.name for field in fields(Architecture))


@dataclass(frozen=True)
class Spaces:
    architecture: Architecture
    action_spec: TensorSpec  # of one environment, on the CPU
    device: torch.device
    env: EnvBase | None = None  # for what it knows beyond its spaces, such as compute_reward

    @classmethod
    def of(cls, env: EnvBase, recipe: Recipe, device: torch.device) -> Self:
        architecture = Architecture.from_env(env, **_network_settings(recipe))
        refuse_unused_image_settings(recipe, architecture)
        return cls(architecture, env.full_action_spec["action"][0].to("cpu"), device, env)

    @classmethod
    def without_env(cls, spaces: Architecture, recipe: Recipe, device: torch.device) -> Self:
        architecture = replace(spaces, **_network_settings(recipe))
        refuse_unused_image_settings(recipe, architecture)
        if spaces.num_actions:
            return cls(architecture, Categorical(spaces.num_actions), device)
        bounds = torch.tensor([spaces.action_low, spaces.action_high])
        low, high = bounds.reshape(2, *spaces.action_shape)
        return cls(architecture, Bounded(low, high, spaces.action_shape), device)

    def sized_by(self, recipe: Recipe) -> Self:
        return replace(self, architecture=replace(self.architecture, **_network_settings(recipe)))

    def transition(self) -> TensorDict:
        """Return one transition of zeros, with the entries that replay keeps."""
        entries = (*self.architecture.observations, *self.architecture.kept)
        state: dict[Key, Any] = {entry.key: entry.zeros() for entry in entries}
        flags = dict.fromkeys((DONE, TERMINATED, TRUNCATED), torch.zeros(1, dtype=torch.bool))
        action = self.action_spec.zero()
        return TensorDict(state | {"action": action, "next": state, REWARD: torch.zeros(1)} | flags)


def _network_settings(recipe: Recipe) -> dict[str, Any]:
    return {name: value for name, value in vars(recipe).items() if name in ARCHITECTURE_FIELDS}
