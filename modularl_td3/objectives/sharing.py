"""Runs a layer that several networks share, such as an encoder, once for each input."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from modularl_td3.internals.pytorch import CALL_OVERRIDE, call_with_hooks, times_changed


def shared_layers(networks: Sequence[nn.Module]) -> list[nn.Module]:
    """Return the outermost layers with weights that are part of more than one of the networks."""
    uses = Counter(layer for network in networks for layer in network.modules())

    def outermost(layer: nn.Module) -> Iterator[nn.Module]:
        is_container = type(layer).forward is nn.Module.forward
        if uses[layer] == 1 or is_container:
            for child in layer.children():
                yield from outermost(child)
        elif any(True for _ in layer.parameters()):
            yield layer

    return list(dict.fromkeys(layer for network in networks for layer in outermost(network)))


class SharedResults:
    """What the shared layers have computed during one call of a loss."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self._layers = layers
        # Each call's outputs come with its inputs, so that nothing else gets their ids.
        self._results: dict[tuple, tuple[list[Any], list[Any]]] = {}
        self._originals: dict[int, tuple[Tensor, int, Tensor]] = {}

    @contextmanager
    def reusing(self, *, weights: str, side: str) -> Iterator[None]:
        """Serve one pass, on the "online" or "target" `weights`, for the actor or the critics."""
        before = [vars(layer).get(CALL_OVERRIDE) for layer in self._layers]
        for layer, override in zip(self._layers, before, strict=True):
            run = override or partial(call_with_hooks, layer)
            vars(layer)[CALL_OVERRIDE] = partial(self._call, layer, run, weights, side)
        try:
            yield
        finally:
            for layer, override in zip(self._layers, before, strict=True):
                del vars(layer)[CALL_OVERRIDE]
                if override is not None:
                    vars(layer)[CALL_OVERRIDE] = override

    def _call(
        self, layer: Any, run: Any, weights: str, side: str, *args: Any, **kwargs: Any
    ) -> Any:
        on_tensordict = isinstance(layer, TensorDictModuleBase)
        if kwargs or (
            on_tensordict and not (len(args) == 1 and isinstance(args[0], TensorDictBase))
        ):
            return run(*args, **kwargs)
        inputs = [args[0].get(key, None) for key in layer.in_keys] if on_tensordict else list(args)
        if not all(isinstance(value, Tensor | None) for value in inputs):
            return run(*args)

        tensors = [value for value in inputs if value is not None]
        learns = any(tensor.requires_grad for tensor in (*tensors, *layer.parameters()))
        key = (layer, weights, *map(self._identity, inputs))
        # Any result serves a pass that needs no gradient. Two losses never share one graph.
        own_key = (*key, side) if learns and torch.is_grad_enabled() else key
        if own_key not in self._results:
            result = run(*args)
            outputs = [result.get(k, None) for k in layer.out_keys] if on_tensordict else [result]
            if not all(isinstance(value, Tensor) for value in outputs):
                return result
            if on_tensordict and result is not args[0]:
                return result
            self._results[own_key] = self._results[key] = (inputs, outputs)

        outputs = [self._copy(t, detach=own_key is key) for t in self._results[own_key][1]]
        if on_tensordict:
            return args[0].update(dict(zip(layer.out_keys, outputs, strict=True)))
        return outputs[0]

    def _copy(self, tensor: Tensor, *, detach: bool) -> Tensor:
        """The next layer may work in place, or be shared too and have to recognise its input."""
        copy = (tensor.detach() if detach else tensor).clone()
        self._originals[id(copy)] = (copy, times_changed(copy), tensor)
        return copy

    def _identity(self, tensor: Tensor | None) -> tuple[int, int] | None:
        if tensor is None:
            return None
        _, changes, original = self._originals.get(id(tensor), (None, None, tensor))
        tensor = original if changes == times_changed(tensor) else tensor
        return id(tensor), times_changed(tensor)
