"""Moving tensors between a network and the `TensorDictParams` that a loss keeps for it."""

import copy

from tensordict import TensorDict, TensorDictBase, TensorDictParams
from torch import nn

from modularl_td3.columns import Columns, Key, flat
from modularl_td3.internals.pytorch import registries


class _Keys(dict[str, Key]):
    """From dotted names to nested keys. `torch.compile` warns of a `functools.cache`."""

    def __missing__(self, name: str) -> Key:
        return self.setdefault(name, tuple(name.split(".")) if "." in name else name)


NESTED_KEYS = _Keys()


def tensors_of(network: nn.Module) -> Columns:
    """Return a network's own parameters and buffers."""
    return flat(TensorDict.from_module(network))


def tensors_in(params: TensorDictParams) -> Columns:
    """Return what `flat` does, parameters first, in a tenth of the time."""
    return {NESTED_KEYS[name]: t for registry in registries(params) for name, t in registry.items()}


class _Params(TensorDictParams):
    def __deepcopy__(self, memo: dict) -> TensorDictParams:
        """The base class clones, which would part a copied optimiser from the copied weights."""
        return _copied(self, memo)


def as_params(tensors: Columns, *batch_size: int) -> TensorDictParams:
    """Hold these very tensors as a module, so that whatever shares one goes on sharing it."""
    params = _Params(TensorDict(tensors, batch_size), no_convert="skip")
    params.no_convert = True
    return params


def share_when_copied(loss: nn.Module, memo: dict) -> None:
    """Make a deep copy of any loss keep its parameters and its networks' in the same tensors."""
    for params in loss.children():
        if isinstance(params, TensorDictParams) and id(params) not in memo:
            memo[id(params)] = _copied(params, memo)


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


def _copied(params: TensorDictParams, memo: dict) -> TensorDictParams:
    return as_params(copy.deepcopy(flat(params), memo), *params.batch_size)
