"""Running a policy on bare tensors, as it behaves during collection."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type

from modularl_td3.columns import Columns, Key, flat

Policy = Callable[[TensorDictBase], TensorDictBase]


def act(policy: Policy, inputs: Columns, batch_size: torch.Size) -> Columns:
    """Return the entries that the policy wrote."""
    # Copies both ways, since either side may overwrite what it handed over. Compiling drops them.
    inputs = {key: value.clone() for key, value in inputs.items()}
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM), in_eval_mode(policy):
        entries = flat(policy(TensorDict(inputs, batch_size=batch_size)))
    return {key: value.clone() for key, value in entries.items() if value is not inputs.get(key)}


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
