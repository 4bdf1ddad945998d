"""Keeps a user's networks and a loss's parameters in the same memory, whatever is done to them."""

from typing import Any

import torch
from torch import Tensor, nn

from modularl_td3.errors import InputError
from modularl_td3.objectives.support.functional import Functional
from modularl_td3.objectives.support.gradients import SharedGradient
from modularl_td3.objectives.support.params import (
    Tensors,
    as_params,
    install,
    nested,
    point_at,
    tensors_in,
    tensors_of,
)

CHANGED = "A network was changed. Call loss.actor_parameters() and loss.critic_parameters() first."


class ParameterViews:
    """Some networks, and the `params` that a loss keeps for them.

    Args:
        prefixes: each network's own tensors are in `params` under its prefix. With None, every
            entry is a stack, [networks, ...], and a network's tensors are views of one row.
        copied: whether the others are copies of the first network, and freeze when it does.
    """

    def __init__(
        self, networks: list[Any], role: str, prefixes: list[str] | None, *, copied: bool = False
    ) -> None:
        self.networks, self.role, self.copied = networks, role, copied
        self.stacked, self._prefixes = prefixes is None, prefixes or []
        owned = [tensors_of(network) for network in networks]
        if self.stacked:
            stacks = {name: _stack([own[name] for own in owned]) for name in owned[0]}
            self.params = as_params(nested(stacks, len(owned)))
        else:
            pairs = zip(self._prefixes, owned, strict=True)
            self.params = as_params(nested({p + k: t for p, own in pairs for k, t in own.items()}))
        self.tie()

    def part(self, tensors: dict[str, Any], index: int) -> Tensors:
        """Return one network's share of tensors that are laid out as `params`."""
        if self.stacked:
            return {name: stack[index] for name, stack in tensors.items()}
        prefix = self._prefixes[index]
        return {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}

    def rows(self) -> dict[str, list[Tensor]]:
        """Return the networks' own weights for each stack that learns."""
        learning = [name for name, stack in self._stacks.items() if stack.requires_grad]
        return {name: [own[name] for own in self._tied] for name in learning}

    def tie(self) -> None:
        """Make the networks use the memory of `params`."""
        held = tensors_in(self.params)
        for index, network in enumerate(self.networks):
            (point_at if self.stacked else install)(network, self.part(held, index))
        self._tied = [Functional(network).tensors for network in self.networks]
        self._stacks = {k: t for k, t in held.items() if self.stacked and _is_weight(t)}
        for name, stack in self._stacks.items():
            if stack.is_floating_point() or stack.is_complex():
                SharedGradient(stack, [own[name] for own in self._tied])
        self._learning, self._addresses = self._flags(self._tied), self._places(self._tied)

    def follow(self) -> list[Functional]:
        """Take over what was replaced, moved or frozen in the networks, and return them."""
        members = [Functional(network) for network in self.networks]
        found = [member.tensors for member in members]
        same = all(map(_identical, found, self._tied)) and self._flags(found) == self._learning
        if torch.compiler.is_dynamo_compiling():
            return members if same else torch.compiler.disable(self.follow, reason=CHANGED)()
        if same and self._places(found) == self._addresses:
            return members
        if self._adopt(found):
            self._freeze_together(found)
            self.tie()
        return [Functional(network) for network in self.networks]

    def _adopt(self, found: list[Tensors]) -> bool:
        held = tensors_in(self.params)
        changes = []
        for index, (own, tied) in enumerate(zip(found, self._tied, strict=True)):
            part = self.part(held, index)
            for name in own | tied:
                new, old = own.get(name), part.get(name)
                if _is_weight(tied.get(name)) and new is not None and not _is_weight(new):
                    return False  # it is swapped in for the length of a functional call
                if new is not old and (_is_weight(new) or _is_weight(tied.get(name))):
                    self._require_alike(name, index, new, old)
                if new is not None and old is not None and new is not old:
                    changes.append((index, name, new, old))
        weights = [weight for network in self.networks for weight in network.parameters()]
        if self.stacked and len(set(weights)) < len(weights):
            raise InputError(
                "The critics now share a layer, but did not when the loss was built. "
                "Give each a layer of its own, or build a new loss."
            )
        for index, name, new, old in changes:
            if _is_weight(new) and not self.stacked:
                self.params.set(tuple((self._prefixes[index] + name).split(".")), new)
            elif new.shape == old.shape and new.data_ptr() != self._addresses[index].get(name):
                old.data.copy_(new.data)  # if it has not moved, its stack has, and counts
        return True

    def _freeze_together(self, found: list[Tensors]) -> None:
        """Rows follow a stack that was frozen or thawed, and copies follow the first critic."""
        leaders = [(found[0], self._learning[0])] if self.copied else []
        leaders.append((self._stacks, self._learning[-1]))
        for tensors, before in leaders:
            for name, leader in tensors.items():
                if leader.requires_grad != before.get(name, leader.requires_grad):
                    for own in found:
                        own[name].requires_grad_(leader.requires_grad)
        for name, stack in self._stacks.items():
            stack.requires_grad_(any(own[name].requires_grad for own in found))

    def _flags(self, owned: list[Tensors]) -> list[dict[str, bool]]:
        """Only between stacks, rows and copies does freezing have to be passed on."""
        tensors = (*owned, self._stacks) if self.stacked or self.copied else ({}, {})
        return [{name: t.requires_grad for name, t in own.items()} for own in tensors]

    def _places(self, owned: list[Tensors]) -> list[dict[str, int]]:
        tensors = (*owned, self._stacks) if self.stacked else [{}] * len(owned)
        return [{name: t.data_ptr() for name, t in own.items()} for own in tensors]

    def _require_alike(self, name: str, index: int, new: Tensor | None, old: Tensor | None) -> None:
        now, then = (
            "missing" if t is None else f"{list(t.shape)}, {t.dtype}, on {t.device}"
            for t in (new, old)
        )
        if now != then:
            raise InputError(
                f"The weight {name} of {self.role.format(index)} is {now}, but was {then} when the "
                "loss was built. Move networks with loss.to(...), and build a new loss for other "
                "layers."
            )


def _is_weight(tensor: Tensor | None) -> bool:
    return isinstance(tensor, nn.Parameter)


def _identical(one: Tensors, other: Tensors) -> bool:
    return len(one) == len(other) and all(tensor is other.get(k) for k, tensor in one.items())


def _stack(rows: list[Tensor]) -> Tensor:
    stack = torch.stack([row.detach() for row in rows])
    return nn.Parameter(stack, rows[0].requires_grad) if _is_weight(rows[0]) else stack
