"""A TensorDict as a flat dict of tensors, which costs far less on a small batch."""

from tensordict import TensorDictBase
from torch import Tensor

Key = str | tuple[str, ...]
Columns = dict[Key, Tensor]


def flat(tensordict: TensorDictBase) -> Columns:
    """Return every tensor, at any depth, under its nested key."""
    entries = tensordict.items(include_nested=True, leaves_only=True)
    return {key: value for key, value in entries if isinstance(value, Tensor)}
