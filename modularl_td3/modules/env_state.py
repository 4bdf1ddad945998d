"""State that an acting module keeps for each environment."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from modularl_td3.errors import InputError

ADD_IS_INIT = (
    "Append torchrl.envs.InitTracker to the environment, or set 'is_init' to True on an episode's "
    "first step and to False on the others."
)


class EnvState(nn.Module):
    """A buffer that takes the shape of the batch it meets, or of the saved one that it loads."""

    value: Tensor

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.register_buffer("value", torch.zeros(0, dtype=dtype))
        self.register_load_state_dict_pre_hook(_take_saved_shape)

    def forward(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """Return the buffer, to be changed in place. A new shape starts from zeros."""
        if self.value.shape != shape:
            self.value = like.new_zeros(shape)
        return self.value


def _take_saved_shape(state: EnvState, state_dict: Any, prefix: str, *_: Any) -> None:
    if (saved := state_dict.get(f"{prefix}value")) is not None:
        state(saved.shape, state.value)


def episode_starts(tensordict: TensorDictBase, batch: tuple[int, ...], *, ndim: int) -> Tensor:
    """Return "is_init" with the shape `batch`, padded on the right to `ndim` dimensions."""
    is_init = tensordict.get("is_init", None)
    if is_init is None:
        raise InputError(
            f"the input has no 'is_init' entry to say where an episode starts. {ADD_IS_INIT}"
        )
    if is_init.shape not in (batch, (*batch, 1)):
        raise InputError(
            f"'is_init' has shape {list(is_init.shape)}, but the batch has shape {list(batch)}. "
            "Give one flag for each environment, and set the TensorDict's batch_size."
        )
    return is_init.bool().reshape((*batch, *[1] * (ndim - len(batch))))
