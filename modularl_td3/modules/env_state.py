"""What an acting module remembers from step to step. None of it is a weight.

TorchRL shares every buffer between a collector's workers, and overwrites it at a weight update.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from modularl_td3.errors import InputError

ADD_IS_INIT = (
    "Append torchrl.envs.InitTracker to the environment, or set 'is_init' to True on an episode's "
    "first step and to False on the others."
)


class EnvState(nn.Module):
    """Each environment's own state, which travels in the TensorDict under `key`.

    Collectors and rollouts hand that entry on from step to step. For a caller that builds each
    step's TensorDict anew, it is kept in `value` instead.
    """

    def __init__(self, key: NestedKey, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.key, self.value = key, torch.zeros(0, dtype=dtype)
        save_without_sharing(self, "value")

    def read(self, tensordict: TensorDictBase, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """Return the state after the step before, or zeros if there was none of this shape."""
        state = tensordict.get(self.key, None)
        state = self.value if state is None else state
        return state.to(like.device) if state.shape == shape else like.new_zeros(shape)

    def write(self, tensordict: TensorDictBase, state: Tensor) -> None:
        if tensordict.get(self.key, None) is None:
            if _form(self.value) == _form(state):
                self.value.copy_(state.detach())  # in place, so that a graph can repeat it
            else:
                with torch.inference_mode(False):
                    self.value = state.detach().clone()
        tensordict.set(self.key, state)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.value = fn(self.value)
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as sending a tensor to another process puts it in memory that both share."""
        return super().__getstate__() | {"value": self.value.clone()}


def save_without_sharing(module: nn.Module, name: str) -> None:
    """Put an attribute that is a tensor into the module's `state_dict`, without being a buffer."""
    module.register_state_dict_post_hook(partial(_save, name))
    module.register_load_state_dict_pre_hook(partial(_load, name))


def _save(name: str, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    state[prefix + name] = getattr(module, name)


def _load(name: str, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    own, saved = getattr(module, name), state.pop(prefix + name, None)
    if saved is not None and saved.shape == own.shape:
        own.copy_(saved)
    elif saved is not None:
        setattr(module, name, saved.to(own.device, copy=True))


def _form(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.dtype, tensor.device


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
