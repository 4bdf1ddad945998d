"""What an acting module remembers from step to step. None of it is a weight.

TorchRL shares every buffer between a collector's workers, and overwrites it at a weight update.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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


_handed_on: ContextVar[bool] = ContextVar("handed_on", default=False)


@contextmanager
def handing_on() -> Iterator[None]:
    """Promise to give each step the state entries of the one before, so that no copy is kept."""
    token = _handed_on.set(True)
    try:
        yield
    finally:
        _handed_on.reset(token)


class EnvState(nn.Module):
    """Each environment's own state, which travels in the TensorDict under `key`.

    Collectors and rollouts hand that entry on from step to step, and collectors leave it out of
    their batches, as it starts with "_". The copy in `value` serves a caller that does not.
    """

    def __init__(self, *name: NestedKey | float, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.key = "_" + "_".join(re.findall(r"[^\W_]+", str(name)))
        self.value, self.like = torch.zeros(0, dtype=dtype), torch.zeros(0, dtype=dtype)
        save_without_sharing(self, "value")

    def read(self, tensordict: TensorDictBase, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """Return the state after the step before, or zeros if there was none of this shape."""
        state = tensordict.get(self.key, None)
        state = self._copy() if state is None else state
        return state.to(like.device) if state.shape == shape else like.new_zeros(shape)

    def write(self, tensordict: TensorDictBase, state: Tensor) -> None:
        if torch.compiler.is_dynamo_compiling() or not (
            self.key in tensordict and _handed_on.get()
        ):
            self._keep(state.detach())
        tensordict.set(self.key, state)

    # Apart, so that a graph depends on `value` only if it uses it.
    def _copy(self) -> Tensor:
        return self.value

    def _keep(self, state: Tensor) -> None:
        if _form(self.value) == _form(state):
            self.value.copy_(state)  # in place, so that a graph can repeat it
        else:
            with torch.inference_mode(False):
                self.value = state.clone()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.value, self.like = fn(self.value), fn(self.like)
        return super()._apply(fn, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy, as sending a tensor to another process puts it in memory that both share."""
        super().__setstate__(state | {"value": state["value"].clone()})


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
