"""Running a network on tensors that are kept elsewhere."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from operator import is_
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, TensorDictParams
from tensordict.nn import TensorDictModuleBase
from torch import nn

from modularl_td3.columns import Columns, Key, flat
from modularl_td3.errors import InputError
from modularl_td3.internals.pytorch import WEIGHT_CACHES, registries

LONG_LIST = 100  # a longer one is data or a log, and no setting

Slots = dict[Key, tuple[dict[str, Any], str]]  # where each tensor is registered, and as what


class Functional:
    """Swaps tensors into a network. It remembers where, since looking costs as much as a pass."""

    unwatched_attributes: tuple[str, ...] = (
        "layers",
        "_slots",
        "_buffers",
        "_caches",
        "_dicts",
        "_empty",
        "_lists",
        "_seen",
    )

    def __init__(self, network: TensorDictModuleBase) -> None:
        self.network = network
        self._seen: list[Any]
        self._survey()

    def refresh(self) -> bool:
        """Look at the network again if any attribute of any layer has changed, and say so."""
        contents = self._contents()
        same_sizes = len(contents) == len(self._seen) and not any(self._empty)
        if same_sizes and all(map(is_, contents, self._seen)):
            return False
        self._survey()
        return True

    def forget(self) -> None:
        """Make the next `refresh` look again."""
        self._seen = []

    def tensors(self) -> Columns:
        return {key: registry[name] for key, (registry, name) in self._slots.items()}

    @contextmanager
    def using(self, tensors: Columns) -> Iterator[None]:
        if self._keeps_tensordicts:  # which their registries only mirror
            with install(self.network, tensors):
                yield
            return
        slots = [(*self._slots[key], t) for key, t in tensors.items() if key in self._slots]
        before = [(registry, name, registry[name]) for registry, name, _ in slots]
        before += [(own, name, own[name]) for own, name in self._caches]
        try:
            for registry, name, tensor in slots:
                registry[name] = tensor
            yield
        finally:
            for registry, name, tensor in before:
                registry[name] = tensor

    def __call__(self, tensors: Columns, inputs: TensorDictBase) -> TensorDictBase:
        """Run the network with `tensors` in place of its own. `inputs` is left as it is."""
        with self.using(tensors):
            buffers = [(registry, name, registry[name]) for registry, name in self._buffers]
            try:
                outputs = self.network(inputs.copy())
            except Exception as error:
                # Checked only now, because some inputs, such as recurrent states, are optional.
                if missing := [k for k in self.network.in_keys if k != "_" and k not in inputs]:
                    raise InputError(
                        f"The batch has no {missing[0]!r}, which a network reads. Store it."
                    ) from error
                raise
            # Statistics that the network assigned, and did not change in place, would be lost.
            for registry, name, old in buffers:
                if (new := registry[name]) is not old and old.shape == new.shape:
                    with torch.no_grad():
                        old.copy_(new)
        return outputs

    def __getstate__(self) -> dict[str, Any]:
        """A copy's layers have other dicts, which its first `refresh` finds."""
        return vars(self) | dict.fromkeys(Functional.unwatched_attributes, ()) | {"_seen": [None]}

    def _survey(self) -> None:
        named = list(self.network.named_modules(remove_duplicate=False))
        self.layers = list(dict.fromkeys(layer for _, layer in named))
        self._keeps_tensordicts = any(isinstance(layer, TensorDictParams) for layer in self.layers)
        self._slots: Slots = {}
        self._buffers = []
        for path, layer in named:
            parameters, buffers = registries(layer)
            for registry in parameters, buffers:
                for name in (name for name, tensor in registry.items() if tensor is not None):
                    self._slots[_KEYS[f"{path}.{name}" if path else name]] = registry, name
            self._buffers += [(buffers, name) for name, t in buffers.items() if t is not None]
        attributes = [vars(layer) for layer in self.layers]
        self._caches = [(own, name) for own in attributes for name in WEIGHT_CACHES if name in own]
        held = [value for own in attributes for value in own.values()]
        inner = [value for value in held if isinstance(value, dict)]
        inner += [vars(value) for value in held if _is_plain_object(value)]
        self._dicts = attributes + [entries for entries in inner if entries]
        self._empty = [entries for entries in inner if not entries]  # most are, and quicker so
        self._lists = [
            value for value in held if isinstance(value, list) and len(value) < LONG_LIST
        ]
        self._seen = self._contents()

    def _contents(self) -> list[Any]:
        return list(chain(*map(dict.values, self._dicts), *self._lists))


def tensors_of(network: nn.Module) -> Columns:
    """Return a network's own parameters and buffers."""
    return flat(TensorDict.from_module(network))


def layers_of(loss: nn.Module) -> list[nn.Module]:
    """Return a loss's modules, with the networks that TorchRL keeps out of its registry."""
    networks = [value for value in vars(loss).values() if isinstance(value, nn.Module)]
    return [layer for module in (loss, *networks) for layer in module.modules()]


def tensors_in(params: TensorDictParams) -> Columns:
    """Return what `flat` does, parameters first, in a tenth of the time."""
    return {_KEYS[name]: t for registry in registries(params) for name, t in registry.items()}


class _Params(TensorDictParams):
    def __deepcopy__(self, memo: dict) -> TensorDictParams:
        """The base class clones, which would part a copied optimiser from the copied weights."""
        return as_params(copy.deepcopy(flat(self), memo), *self.batch_size)


def as_params(tensors: Columns, *batch_size: int) -> TensorDictParams:
    """Hold these very tensors as a module, so that whatever shares one goes on sharing it."""
    params = _Params(TensorDict(tensors, batch_size), no_convert="skip")
    params.no_convert = True
    return params


def share_when_copied(loss: nn.Module, memo: dict) -> None:
    """Make a deep copy of any loss keep its parameters and its networks' in the same tensors."""
    for params in loss.children():
        if isinstance(params, TensorDictParams) and id(params) not in memo:
            memo[id(params)] = as_params(copy.deepcopy(flat(params), memo), *params.batch_size)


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


def _is_plain_object(value: object) -> bool:
    return type(getattr(value, "__dict__", None)) is dict and not callable(value)


def _set_mode(layer: nn.Module, training: bool) -> None:
    if "training" in vars(layer):  # a module's `__setattr__` takes ten times as long
        vars(layer)["training"] = training
    else:
        layer.training = training


class _Keys(dict[str, Key]):
    """From dotted names to nested keys. `torch.compile` warns of a `functools.cache`."""

    def __missing__(self, name: str) -> Key:
        return self.setdefault(name, tuple(name.split(".")) if "." in name else name)


_KEYS = _Keys()
