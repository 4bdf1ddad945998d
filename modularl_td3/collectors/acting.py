"""Running a policy on bare tensors, as it behaves during collection."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type

from modularl_td3.columns import Columns, Key, flat
from modularl_td3.modules.env_state import handing_on

Policy = Callable[[TensorDictBase], TensorDictBase]


class Acting:
    """Hands on from step to step what the policy's modules keep in the TensorDict.

    That is each entry whose name starts with "_", as with our modules and TorchRL's noise. Those
    are left out of the results, as TorchRL's collectors leave them out. A recurrent state is
    handed on too, from under "next", and starts each episode as zeros.
    """

    def __init__(self, policy: Policy, batch_size: torch.Size) -> None:
        self.policy, self._batch_size = policy, batch_size
        self.carried: Columns = {}  # changed in place
        self.hidden_keys = hidden_keys(policy)

    def __call__(self, inputs: Columns) -> Columns:
        """Return the entries that the policy wrote."""
        # Copies both ways, as either side may overwrite what it handed over. Compiling drops them.
        known = {key: self.carried[key] for key in self.hidden_keys if key in self.carried}
        inputs = self.carried | (known and restarted(known, inputs["is_init"])) | inputs
        inputs = {key: value.clone() for key, value in inputs.items()}
        with (
            torch.no_grad(),
            set_exploration_type(ExplorationType.RANDOM),
            in_eval_mode(self.policy),
            handing_on(),
        ):
            entries = flat(self.policy(TensorDict(inputs, batch_size=self._batch_size)))
        hidden = {key: entries[under_next(key)] for key in self.hidden_keys}
        for key, value in ({k: entries[k] for k in entries if is_carried(k)} | hidden).items():
            if key in self.carried:
                self.carried[key].copy_(value)
            else:
                self.carried[key] = value.clone()
        written = [key for key, value in entries.items() if value is not inputs.get(key)]
        read = {key: inputs[key] if key in inputs else 0 * after for key, after in hidden.items()}
        return read | {key: entries[key].clone() for key in written if not is_carried(key)}


def restarted(state: Columns, is_init: torch.Tensor) -> Columns:
    """Return a recurrent state with zeros in the rows whose episode starts."""
    rows = is_init.squeeze(-1)
    return {
        key: value.masked_fill(rows[..., *[None] * (value.ndim - rows.ndim)], 0)
        for key, value in state.items()
    }


def is_carried(key: Key) -> bool:
    return isinstance(key, str) and key.startswith("_")


@contextmanager
def in_eval_mode(policy: Policy) -> Iterator[None]:
    """Leave each module's flag as it was: a learner may be training the same networks."""
    training = [part for root in modules(policy) for part in root.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


def hidden_keys(policy: Policy) -> list[Key]:
    """The keys that a recurrent policy writes under "next", to read them a step later."""
    written = [key for key in getattr(policy, "out_keys", ()) if isinstance(key, tuple)]
    return [key[1] if len(key) == 2 else key[1:] for key in written if key[0] == "next"]


def under_next(key: Key) -> tuple[str, ...]:
    return ("next", key) if isinstance(key, str) else ("next", *key)


def modules(*candidates: object) -> list[nn.Module]:
    return [candidate for candidate in candidates if isinstance(candidate, nn.Module)]
