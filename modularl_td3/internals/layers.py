"""The private names of `nn.Module` and `Tensor` that running a user's network relies on."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# If a module has this attribute, calling the module calls it, in place of the hooks and `forward`.
CALL_OVERRIDE = "_compiled_call_impl"
# Where a recurrent layer remembers the weights that it last ran on.
WEIGHT_CACHES = ("_flat_weights", "_flat_weight_refs")


def registries(layer: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the dicts of a layer's own parameters and buffers. Writing to them has no checks."""
    return layer._parameters, layer._buffers


def forward_hooks(layer: nn.Module) -> list[Callable[..., Any]]:
    return [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]


def call_with_hooks(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call a layer as if it had no `CALL_OVERRIDE`."""
    return layer._call_impl(*args, **kwargs)


def views_like(flat: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Part a vector into views with the shapes of `tensors`, in one call."""
    return torch._utils._unflatten_dense_tensors(flat, tensors)


def times_changed(tensor: Tensor) -> int:
    """Count the operations that have changed a tensor in place."""
    return 0 if tensor.is_inference() else tensor._version


def gradient_hooks(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    return list((tensor._backward_hooks or {}).values())


@contextmanager
def without_gradient_hooks(tensors: Iterable[Tensor]) -> Iterator[None]:
    saved = [(hooks, dict(hooks)) for tensor in tensors if (hooks := tensor._backward_hooks)]
    for hooks, _ in saved:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, contents in saved:
            hooks.update(contents)
