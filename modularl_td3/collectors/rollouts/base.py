"""What the rollouts of this package's environments share."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from modularl_td3.capture import Captured
from modularl_td3.collectors.acting import Acting, Policy, is_carried
from modularl_td3.columns import Columns, flat
from modularl_td3.envs.base import DONE_KEYS, BatchedEnv
from modularl_td3.envs.gym.pitfalls import is_simulation
from modularl_td3.errors import InputError
from modularl_td3.generators import OwnGenerators
from modularl_td3.internals.torchrl import unchecked_tensordict

NEVER_SET = (*DONE_KEYS, ("next", "is_init"))  # flags that TorchRL's layout has all the same
NEXT_DONE = ("next", "done")


def number_new_episodes(traj_ids: Tensor, ended: Tensor) -> None:
    """Give the rows that ended the next free ids, in place."""
    ended = ended.reshape(len(traj_ids), -1).any(dim=-1)
    traj_ids.copy_(torch.where(ended, traj_ids.max() + ended.cumsum(0), traj_ids))


class BatchedRollout(ABC):
    """Drives a `BatchedEnv` with bare tensors, and builds one TensorDict at the end."""

    inputs: Columns  # the observations and is_init that the policy sees next; changed in place
    _captured: Captured  # returns what the policy wrote
    failure: Exception | None = None  # that cut the latest batch short

    def __init__(self, env: BatchedEnv, policy: Policy, traj_ids: Tensor) -> None:
        self.env, self.traj_ids = env, traj_ids
        self._acting = Acting(policy, env.batch_size)
        self.env_generators = OwnGenerators(env.device, enabled=not is_simulation(env))
        self._action_spec = env.full_action_spec["action"]

    def reset(self, mask: Tensor) -> None:
        mask = mask.reshape(-1, 1)
        self._set_inputs(self.env.restart(mask) | {"is_init": mask | self.inputs["is_init"]})

    def run(self, steps: int) -> TensorDict:
        with self._captured.repeating(undisturbed=self.env.traceable):
            entries, written = self._run(steps)
        for key in written[-1] if written else ():
            entries[key] = torch.stack([row[key] for row in written], dim=1)
        shape = torch.Size((self.env.num_envs, len(written)))
        return assemble(entries, shape, self.traj_ids.device)

    def save(self) -> dict[str, Any]:
        return TensorDict(self.inputs | self._acting.carried).clone().to_dict()

    def load(self, saved: dict[str, Any]) -> None:
        entries = flat(TensorDict(saved).to(self.env.device).clone())
        self._set_inputs(entries)
        hidden = self._acting.hidden_keys
        self._acting.carried = {k: t for k, t in entries.items() if is_carried(k) or k in hidden}

    @abstractmethod
    def _run(self, steps: int) -> tuple[Columns, list[Columns]]:
        """Return the usual entries as [env, time], and what else the policy wrote at each step."""

    def _decide(self) -> Columns:
        written = self._acting(self.inputs)
        action, spec = written.get("action"), self._action_spec
        if action is None or (action.shape, action.dtype) != (spec.shape, spec.dtype):
            found = {key: (list(value.shape), value.dtype) for key, value in written.items()}
            raise InputError(
                f"the policy must write an 'action' of shape {list(spec.shape)} and dtype "
                f"{spec.dtype}, but wrote {found}."
            )
        return written

    def _set_inputs(self, entries: Columns) -> None:
        for key, tensor in self.inputs.items():
            tensor.copy_(entries[key])


def assemble(entries: Columns, shape: torch.Size, device: torch.device) -> TensorDict:
    """Build the batch without TensorDict's checks, which would cost as much as ten steps."""
    leaves: dict[str, Any] = {}
    branches: dict[str, Columns] = {}
    for key, value in entries.items():
        if isinstance(key, str):
            leaves[key] = value
        else:
            branches.setdefault(key[0], {})[key[1] if len(key) == 2 else key[1:]] = value
    leaves |= {name: assemble(branch, shape, device) for name, branch in branches.items()}
    return unchecked_tensordict(leaves, shape, device, [None, "time"])
