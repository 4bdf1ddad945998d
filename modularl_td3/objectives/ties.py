"""Keeps a user's network and the loss's parameters in the same memory, whatever is done to it."""

import torch
from tensordict import TensorDictParams, unravel_key
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from modularl_td3.columns import Columns, Key
from modularl_td3.errors import InputError
from modularl_td3.objectives.functional import Functional
from modularl_td3.objectives.params import install, point_at, tensors_in


class Tied(Functional):
    """A network whose tensors are those of `params`, of `params[entry]`, or views of one `row`."""

    unwatched_attributes = (*Functional.unwatched_attributes, "_tied")

    def __init__(
        self, network: TensorDictModuleBase, role: str, *, entry: str = "", row: int | None = None
    ) -> None:
        super().__init__(network)
        self.role, self.entry, self.row = role, entry, row
        self._tied: dict[Key, tuple[Tensor, int]] = {}

    def part_of(self, tensors: Columns) -> Columns:
        """Return this network's share of the tensors of `params`, under its own keys."""
        if self.row is not None:
            return {key: stack[self.row] for key, stack in tensors.items()}
        if self.entry:
            return {unravel_key(key[1:]): t for key, t in tensors.items() if key[0] == self.entry}
        return tensors

    def tie(self, params: TensorDictParams) -> None:
        (install if self.row is None else point_at)(self.network, self.part_of(tensors_in(params)))
        self.refresh()
        self._tied = {key: (t, self._address(t)) for key, t in self.tensors().items()}

    def follow(self, params: TensorDictParams) -> bool:
        """Take over the tensors that were replaced in the network. Say if a weight was."""
        own = self.tensors()
        replaced = [
            key
            for key, (tensor, address) in self._tied.items()
            if own.get(key) is not tensor or self._address(tensor) != address
        ]
        added = [key for key in own.keys() - self._tied if isinstance(own[key], nn.Parameter)]
        if not replaced and not added:
            return False
        self.forget()  # in case this is refused
        held = self.part_of(tensors_in(params))
        weights = [key for key in replaced if isinstance(self._tied[key][0], nn.Parameter)]
        for key in added + weights:
            self._require_alike(key, own.get(key), held.get(key))
        if not all(isinstance(own[key], nn.Parameter) for key in weights):
            return False  # swapped in for the length of a functional call
        for key in replaced:
            if key in weights and self.row is None:
                params.set((self.entry, key) if self.entry else key, own[key])
            elif key in own and key in held and own[key].shape == held[key].shape:
                with torch.no_grad():
                    held[key].data.copy_(own[key])
        self.tie(params)
        return bool(weights)

    def _address(self, tensor: Tensor) -> int:
        return 0 if self.row is None else tensor.data_ptr()

    def _require_alike(self, key: Key, new: Tensor | None, old: Tensor | None) -> None:
        now, then = (
            "missing" if t is None else f"{list(t.shape)}, {t.dtype}, on {t.device}"
            for t in (new, old)
        )
        if now != then:
            name = key if isinstance(key, str) else ".".join(key)
            raise InputError(
                f"The weight {name} of {self.role} is {now}, but was {then} when the loss was "
                "built. Move networks with loss.to(...), and build a new loss for other layers."
            )
