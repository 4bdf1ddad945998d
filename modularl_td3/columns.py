"""A TensorDict as a flat dict of tensors, which costs far less on a small batch."""

from tensordict import TensorDictBase
from torch import Tensor

Key = str | tuple[str, ...]
Columns = dict[Key, Tensor]

STEPS = "steps_to_next_obs"  # the column of n-step rows that replay writes and losses read
TRAJ_IDS = ("collector", "traj_ids")


def flat(tensordict: TensorDictBase) -> Columns:
    """Return every tensor, at any depth, under its nested key."""
    entries = tensordict.items(include_nested=True, leaves_only=True)
    return {key: value for key, value in entries if isinstance(value, Tensor)}
