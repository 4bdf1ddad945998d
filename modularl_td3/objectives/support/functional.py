"""Runs a network on tensors that are kept elsewhere, or in eval mode, and puts it back."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase, TensorDictParams
from torch import nn

from modularl_td3.errors import InputError
from modularl_td3.internals.pytorch import WEIGHT_CACHES, registries
from modularl_td3.objectives.support.params import Tensors, install


class Functional:
    """A network as it is at this moment: its layers, and where each of its tensors is held."""

    def __init__(self, network: Any) -> None:
        self.network = network
        self.layers: list[nn.Module] = []
        self._slots: dict[str, tuple[dict[str, Any], str]] = {}
        for path, layer in network.named_modules(remove_duplicate=False):
            self.layers.append(layer)
            for registry in registries(layer):
                for name, tensor in registry.items():
                    if tensor is not None:
                        self._slots[f"{path}.{name}" if path else name] = registry, name
        self.tensors: Tensors = {key: held[name] for key, (held, name) in self._slots.items()}

    def __call__(self, tensors: Tensors, inputs: TensorDictBase) -> TensorDictBase:
        """Run the network with `tensors` in place of its own. `inputs` is left as it is."""
        tensors = {key: tensor for key, tensor in tensors.items() if key in self._slots}
        if any(isinstance(layer, TensorDictParams) for layer in self.layers):
            with install(self.network, tensors):  # their registries only mirror their entries
                return self._run(inputs)
        slots = [(*self._slots[key], tensor) for key, tensor in tensors.items()]
        before = [(held, name, held[name]) for held, name, _ in slots]
        for layer in self.layers:
            if isinstance(layer, nn.RNNBase):
                before += [(vars(layer), name, getattr(layer, name)) for name in WEIGHT_CACHES]
        try:
            for held, name, tensor in slots:
                held[name] = tensor
            outputs = self._run(inputs)
            # Statistics that the network assigned, and did not change in place, would be lost.
            for held, name, tensor in slots:
                if held[name] is not tensor and held[name].shape == tensor.shape:
                    with torch.no_grad():
                        tensor.copy_(held[name])
            return outputs
        finally:
            for held, name, tensor in before:
                held[name] = tensor

    def _run(self, inputs: TensorDictBase) -> TensorDictBase:
        try:
            return self.network(inputs.copy())
        except Exception as error:
            # Checked only now, because some inputs, such as recurrent states, are optional.
            if missing := [key for key in self.network.in_keys if key != "_" and key not in inputs]:
                raise InputError(
                    f"The batch has no {missing[0]!r}, which a network reads. Store it."
                ) from error
            raise


def layers_of(loss: nn.Module) -> list[nn.Module]:
    """Return a loss's modules, with the networks that TorchRL keeps out of its registry."""
    names = [name.removesuffix("_params") for name, _ in loss.named_children()]
    networks = [network for name in names if isinstance(network := vars(loss).get(name), nn.Module)]
    return [layer for module in (loss, *networks) for layer in module.modules()]


@contextmanager
def evaluating(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Turn off dropout and the updating of statistics, then restore each layer's own mode."""
    training = [layer for layer in layers if layer.training]
    for layer in training:
        # cuDNN cannot differentiate an RNN in eval mode, which only matters to its dropout.
        _set_mode(layer, isinstance(layer, nn.RNNBase) and not layer.dropout)
    try:
        yield
    finally:
        for layer in training:
            _set_mode(layer, True)


def _set_mode(layer: nn.Module, training: bool) -> None:
    if torch.compiler.is_dynamo_compiling() or "training" not in vars(layer):
        layer.training = training
    else:  # a module's `__setattr__` takes ten times as long
        vars(layer)["training"] = training
