"""Running a network on tensors that are kept elsewhere."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from tensordict import TensorDict, TensorDictBase, TensorDictParams
from tensordict.nn import TensorDictModuleBase
from torch import nn

from modularl_td3.columns import Columns, flat
from modularl_td3.errors import InputError


def tensors_of(network: nn.Module) -> Columns:
    """Return a network's own parameters and buffers."""
    return flat(TensorDict.from_module(network))


class _Params(TensorDictParams):
    def __deepcopy__(self, memo: dict) -> TensorDictParams:
        """The base class clones, which would part a copied optimiser from the copied weights."""
        return as_params(copy.deepcopy(flat(self), memo), *self.batch_size)


def as_params(tensors: Columns, *batch_size: int) -> TensorDictParams:
    """Hold these very tensors as a module, so that whatever shares one goes on sharing it."""
    params = _Params(TensorDict(tensors, batch_size), no_convert="skip")
    params.no_convert = True
    return params


def install(network: nn.Module, tensors: Columns) -> TensorDictBase:
    """Put `tensors` in place of the network's own, for good or until the end of a `with` block."""
    params = TensorDict(tensors)
    # A network that keeps a TensorDictParams, as the multi-agent ones do, relies on its shape.
    for name, layer in network.named_modules():
        if isinstance(layer, TensorDictParams) and (key := tuple(name.split("."))) in params:
            params[key].batch_size = layer.batch_size
    return params.to_module(network, preserve_module_state=False)


def point_at(network: nn.Module, tensors: Columns) -> None:
    """Make a network's tensors views of `tensors`. Optimisers that hold them stay valid."""
    for key, own in tensors_of(network).items():
        if key not in tensors:
            continue
        view = tensors[key].data
        if own.is_meta != view.is_meta:  # `.data` cannot cross to or from the meta device
            is_weight = isinstance(own, nn.Parameter)
            install(network, {key: nn.Parameter(view, own.requires_grad) if is_weight else view})
            continue
        own.data = view
        if own.grad is not None:
            own.grad = own.grad.to(view)


def run(network: TensorDictModuleBase, tensors: Columns, inputs: TensorDictBase) -> TensorDictBase:
    """Call a network with `tensors` in place of its own. `inputs` is left as it is."""
    with install(network, tensors):
        before = dict(network.named_buffers())
        try:
            outputs = network(inputs.copy())
        except Exception as error:
            # Checked only now, because some inputs, such as recurrent states, are optional.
            if missing := [key for key in network.in_keys if key != "_" and key not in inputs]:
                raise InputError(
                    f"The batch has no {missing[0]!r}, which a network reads. Store it."
                ) from error
            raise
        # Statistics that the network assigned, instead of changing them in place, would be lost.
        for name, new in network.named_buffers():
            old = before.get(name, new)
            if old is not new and old.shape == new.shape:
                with torch.no_grad():
                    old.copy_(new)
    return outputs


@contextmanager
def evaluating(*networks: nn.Module) -> Iterator[None]:
    """Turn off dropout and the updating of statistics, then restore each layer's own mode."""
    layers = [layer for network in networks for layer in network.modules() if layer.training]
    for layer in layers:
        # cuDNN cannot differentiate an RNN in eval mode, which only matters to its dropout.
        layer.training = isinstance(layer, nn.RNNBase) and not layer.dropout
    try:
        yield
    finally:
        for layer in layers:
            layer.training = True
