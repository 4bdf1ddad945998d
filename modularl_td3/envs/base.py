"""The protocol that every environment of this package follows beneath TorchRL's."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from modularl_td3.columns import Key
from modularl_td3.envs.info import InfoMeans
from modularl_td3.envs.spaces import action_spec, observation_spec
from modularl_td3.errors import InputError
from modularl_td3.leaves import leaves

Observation = dict[Key, Tensor]
Snapshot = dict[str, Any]

DONE_KEYS = ("done", "terminated", "truncated")


class Outcome(NamedTuple):
    """What one step did to N environments. No later step changes these tensors."""

    observation: Observation  # [N, ...]; the true final one where an episode ended
    reward: Tensor  # [N, 1], float32
    terminated: Tensor  # [N, 1], bool
    truncated: Tensor  # [N, 1], bool


class BatchedEnv(EnvBase):
    """A TorchRL environment of batch size [num_envs] that can also be driven with bare tensors.

    A subclass writes `advance`, `restart` and `_set_seed`. TorchRL's `step` and `reset` are built
    on them here, and `DeviceCollector` calls them directly. The spaces describe one environment.
    """

    # True when `advance` and `restart` are pure torch code that changes state only in place.
    traceable: ClassVar[bool] = False

    info_means: InfoMeans | None = None  # of an environment whose steps have an info

    def __init__(
        self,
        *,
        num_envs: int,
        observation_space: Space,
        action_space: Space,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(device=device, batch_size=[num_envs])
        self.num_envs = num_envs
        flag = Categorical(2, shape=(num_envs, 1), dtype=torch.bool, device=self.device)
        self.declare_observations(observation_space)
        self.action_spec = action_spec(action_space, num_envs, self.device)
        self.reward_spec = Unbounded((num_envs, 1), dtype=torch.float32, device=self.device)
        self.done_spec = Composite(
            {key: flag.clone() for key in DONE_KEYS}, shape=(num_envs,), device=self.device
        )

    def declare_observations(self, observation_space: Space) -> None:
        num_envs = self.num_envs
        observations = observation_spec(observation_space, num_envs, self.device)
        # Whatever their names, these are no bookkeeping.
        self.declared_keys = list(observations.keys(include_nested=True, leaves_only=True))
        boxes = {x.key: x.space for x in leaves(observation_space) if isinstance(x.space, Box)}
        ranges = {
            k: (int(x.low.min()), int(x.high.max()))
            for k, x in boxes.items()
            if x.dtype == np.uint8
        }
        self.pixel_ranges = [(key, bounds) for key, bounds in ranges.items() if bounds != (0, 255)]
        observations["is_init"] = Categorical(
            2, (num_envs, 1), dtype=torch.bool, device=self.device
        )
        self.observation_spec = observations

    @abstractmethod
    def advance(self, action: Tensor) -> Outcome:
        """Step every environment. Those that end must be restarted before the next step."""

    @abstractmethod
    def restart(self, mask: Tensor) -> Observation:
        """Reset the rows where `mask` ([N, 1], bool) is set; return fresh observations of all."""

    @abstractmethod
    def _set_seed(self, seed: int | None) -> None:
        """Make the episodes that start from now on depend on `seed` alone."""

    def snapshot(self) -> Snapshot | None:
        """Copy the state as nested dicts of tensors and JSON values, or None if it is unknown."""
        return None

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to a snapshot in place, so that the episodes continue bit for bit."""
        raise InputError(f"{type(self).__name__} cannot restore its state. Reset it instead.")

    def reported_successes(self) -> Tensor:
        """Return what the last step's info says of success in the rows that ended: [N], or NaN."""
        return torch.full((self.num_envs,), torch.nan)

    def check_health(self) -> None:
        """Raise `RunError` if the simulation went wrong since the last check. May synchronise."""

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if "_step" in tensordict:
            raise InputError(
                f"{type(self).__name__} steps all its environments at once. Drop the '_step' mask."
            )
        outcome = self.advance(tensordict["action"].detach())
        return TensorDict(step_entries(outcome), batch_size=self.batch_size, device=self.device)

    def _reset(self, tensordict: TensorDictBase | None = None, **options: Any) -> TensorDictBase:
        if options:
            raise InputError(f"reset() takes no options, but got {options}. To seed, use set_seed.")
        mask = None if tensordict is None else tensordict.get("_reset", None)
        if mask is None:
            mask = torch.ones(self.num_envs, 1, dtype=torch.bool, device=self.device)
        mask = mask.reshape(self.num_envs, 1).to(self.device, copy=True)
        entries = {**self.restart(mask), "is_init": mask}
        return TensorDict(entries, batch_size=self.batch_size, device=self.device)


def step_entries(outcome: Outcome) -> dict[Key, Tensor]:
    """Name an outcome's tensors as TorchRL does under "next"."""
    return {
        **outcome.observation,
        "reward": outcome.reward,
        "terminated": outcome.terminated,
        "truncated": outcome.truncated,
        "done": outcome.terminated | outcome.truncated,
        "is_init": torch.zeros_like(outcome.terminated),
    }
