"""Moves tensors between a network and the `TensorDictParams` that a loss keeps for it."""

import copy

from tensordict import TensorDict, TensorDictBase, TensorDictParams
from torch import Tensor, nn

from modularl_td3.columns import flat
from modularl_td3.internals.pytorch import registries

Tensors = dict[str, Tensor]  # by dotted names


def tensors_of(network: nn.Module) -> Tensors:
    """Return a network's own parameters and buffers, in the order that TorchRL gives them."""
    return TensorDict.from_module(network).flatten_keys(".").to_dict()


def tensors_in(params: TensorDictParams) -> Tensors:
    """Return the entries, parameters first."""
    parameters, buffers = registries(params)
    return {**parameters, **buffers}


class _Params(TensorDictParams):
    def __deepcopy__(self, memo: dict) -> TensorDictParams:
        """The base class clones, which would part a copied optimiser from the copied weights."""
        return _copied(self, memo)


def as_params(tensors: TensorDictBase) -> TensorDictParams:
    """Hold these very tensors as a module, so that whatever shares one goes on sharing it."""
    params = _Params(tensors, no_convert="skip")
    params.no_convert = True
    return params


def nested(tensors: Tensors, *batch_size: int) -> TensorDict:
    return TensorDict({tuple(name.split(".")): t for name, t in tensors.items()}, batch_size)


def share_when_copied(loss: nn.Module, memo: dict) -> None:
    """Make a deep copy of any loss keep its parameters and its networks' in the same tensors."""
    for params in loss.children():
        if isinstance(params, TensorDictParams) and id(params) not in memo:
            memo[id(params)] = _copied(params, memo)


def install(network: nn.Module, tensors: Tensors) -> TensorDictBase:
    """Put `tensors` in place of the network's own, for good or until the end of a `with` block."""
    params = nested(tensors)
    # A network that keeps a TensorDictParams, as the multi-agent ones do, relies on its shape.
    for name, layer in network.named_modules():
        if isinstance(layer, TensorDictParams) and (key := tuple(name.split("."))) in params:
            params[key].batch_size = layer.batch_size
    return params.to_module(network, preserve_module_state=False)


def point_at(network: nn.Module, tensors: Tensors) -> None:
    """Make a network's tensors views of `tensors`. Optimisers that hold them stay valid."""
    for name, own in tensors_of(network).items():
        if name not in tensors:
            continue
        view = tensors[name].data
        if own.is_meta != view.is_meta:  # `.data` cannot cross to or from the meta device
            is_weight = isinstance(own, nn.Parameter)
            install(network, {name: nn.Parameter(view, own.requires_grad) if is_weight else view})
        else:
            own.data = view


def _copied(params: TensorDictParams, memo: dict) -> TensorDictParams:
    return as_params(TensorDict(copy.deepcopy(flat(params), memo), params.batch_size))
