"""Running a network on tensors that are kept elsewhere, or in eval mode, and putting it back."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from operator import is_
from typing import Any

import torch
from tensordict import TensorDictBase, TensorDictParams
from tensordict.nn import TensorDictModuleBase
from torch import nn

from modularl_td3.columns import Columns, Key
from modularl_td3.errors import InputError
from modularl_td3.internals.pytorch import WEIGHT_CACHES, registries
from modularl_td3.objectives.params import NESTED_KEYS, install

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
                    self._slots[NESTED_KEYS[f"{path}.{name}" if path else name]] = registry, name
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


def layers_of(loss: nn.Module) -> list[nn.Module]:
    """Return a loss's modules, with the networks that TorchRL keeps out of its registry."""
    networks = [value for value in vars(loss).values() if isinstance(value, nn.Module)]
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


def _is_plain_object(value: object) -> bool:
    return type(getattr(value, "__dict__", None)) is dict and not callable(value)


def _set_mode(layer: nn.Module, training: bool) -> None:
    if "training" in vars(layer):  # a module's `__setattr__` takes ten times as long
        vars(layer)["training"] = training
    else:
        layer.training = training
