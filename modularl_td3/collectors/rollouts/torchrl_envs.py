"""The rollout of a TorchRL environment that is not one of this package's."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from modularl_td3.capture import Captured
from modularl_td3.collectors.acting import Acting, Policy
from modularl_td3.collectors.rollouts.base import number_new_episodes
from modularl_td3.columns import TRAJ_IDS, flat
from modularl_td3.generators import OwnGenerators


class TorchRLRollout:
    """Drives the env through `step_and_maybe_reset`. Only the policy is captured."""

    failure = None

    def __init__(self, env: EnvBase, policy: Policy, traj_ids: Tensor, compile: bool) -> None:
        self.env, self.traj_ids = env, traj_ids
        self._known = [*env.observation_keys, *env.state_keys, *env.done_keys]
        self._act = Captured(Acting(policy, env.batch_size), name="policy", enabled=compile)
        self.env_generators = OwnGenerators(traj_ids.device, enabled=True)
        self._current: Any = None

    def reset(self, mask: Tensor) -> None:
        if self._current is None or mask.all():
            self._current = self.env.reset()
            return
        shape = self.env.full_done_spec["done"].shape
        self._current["_reset"] = mask.reshape(shape)
        self._current = self.env.reset(self._current, select_reset_only=True)

    def run(self, steps: int) -> TensorDictBase:
        rows = []
        for _ in range(steps):
            current = self._current.clone()  # the env may have handed out its own state
            entries = flat(current)
            current.update(self._act({key: entries[key] for key in self._known if key in entries}))
            with self.env_generators:
                row, self._current = self.env.step_and_maybe_reset(current)
            rows.append(row.copy().set(TRAJ_IDS, self.traj_ids.reshape(row.shape)).clone())
            number_new_episodes(self.traj_ids, row["next", "done"])
        batch: TensorDictBase = torch.stack(rows, dim=len(self.env.batch_size))
        for flags in (batch, batch["next"]):
            if "truncated" not in flags:  # as in TorchRL's default done spec
                flags["truncated"] = flags["done"] & ~flags["terminated"]
        return batch.refine_names(..., "time")
