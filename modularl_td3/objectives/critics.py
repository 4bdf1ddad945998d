"""An ensemble of critics whose weights are stacked, yet still belong to the user's modules."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, TensorDictParams, unravel_key
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.objectives.utils import RANDOM_MODULE_LIST

from modularl_td3.columns import Columns
from modularl_td3.errors import InputError
from modularl_td3.internals.pytorch import forward_hooks
from modularl_td3.objectives.fan_out import fan_out_rows, fan_out_stacks
from modularl_td3.objectives.params import as_params, tensors_in, tensors_of
from modularl_td3.objectives.ties import Tied

MODULE_INTERNALS = set(vars(nn.Module()))


@dataclass
class Weights:
    """Tensors in the layout of `params`, and each critic's share of them."""

    all: Columns
    _members: list[Tied]

    @cached_property
    def each(self) -> list[Columns]:
        if self._members[0].row is None:
            return [member.part_of(self.all) for member in self._members]
        rows = {key: stack.unbind() for key, stack in self.all.items()}
        return [{key: row[i] for key, row in rows.items()} for i in range(len(self._members))]


class Critics:
    """The critics of a loss, and the layout of the `params` that the loss keeps for them.

    Stacked: every entry of `params` is [critics, ...], and each critic's own tensors are views of
    its row. Critics that differ in shape, or share tensors with each other or with the actor, are
    not stacked: `params["0"]`, `params["1"]`, ... then hold their own tensors.
    """

    unwatched_attributes = ("_stacks", "_tensors", "_status")

    def __init__(
        self, networks: list[TensorDictModuleBase], actor: nn.Module, *, copied: bool
    ) -> None:
        self.networks = networks
        self.in_keys = list(dict.fromkeys(key for network in networks for key in network.in_keys))
        owned = [tensors_of(network) for network in networks]
        identities = [id(tensor) for tensors in owned for tensor in tensors.values()]
        unshared = set(identities) - set(map(id, tensors_of(actor).values()))
        same_layout = all(_layout(tensors) == _layout(owned[0]) for tensors in owned)
        self.stacked = same_layout and 0 < len(unshared) == len(identities)
        self.members = [
            Tied(network, f"critic {i}", row=i)
            if self.stacked
            else Tied(network, f"critic {i}", entry=str(i))
            for i, network in enumerate(networks)
        ]
        self._copied = copied  # then the user holds the first alone, which speaks for all
        self._vmap_works = True
        self._inspect()

    @property
    def layers(self) -> list[nn.Module]:
        return [layer for member in self.members for layer in member.layers]

    @property
    def batches(self) -> bool:
        """Eager, vmap costs more than it saves on two critics, but it orders dropout's draws."""
        count = len(self.members)
        pays = count > 2 or (count == 2 and (self._random or torch.compiler.is_compiling()))
        return pays and self._alike and self._vmap_works

    def gather(self) -> TensorDictParams:
        """Build `params` from the critics' present weights."""
        owned = [tensors_of(network) for network in self.networks]
        if not self.stacked:
            return as_params(
                {
                    unravel_key((str(i), key)): t
                    for i, tensors in enumerate(owned)
                    for key, t in tensors.items()
                }
            )
        stacks = {}
        for key, first in owned[0].items():
            stack = torch.stack([tensors[key].detach() for tensors in owned])
            is_weight = isinstance(first, nn.Parameter)
            stacks[key] = nn.Parameter(stack, first.requires_grad) if is_weight else stack
        return as_params(stacks, len(owned))

    def tie(self, params: TensorDictParams) -> None:
        """Make the critics use the memory of `params`."""
        for member in self.members:
            member.tie(params)
        stacks = self._stacks_in(params)
        self._stacks = dict(zip(stacks, _status(stacks.values()), strict=True))
        own = (tensor for member in self.members for tensor in member.tensors().values())
        self._tensors = [*stacks.values(), *own]
        self._status = _status(self._tensors)

    def follow(self, params: TensorDictParams) -> bool:
        """Take over what was replaced, set or frozen in the critics. Say if a weight was."""
        if any([member.refresh() for member in self.members]):  # noqa: C419
            self._inspect()
        elif self._status == _status(self._tensors):
            return False
        replaced = any([member.follow(params) for member in self.members])  # noqa: C419
        if replaced and self.stacked:
            self._require_unshared()
        if self._copied:
            self._freeze_copies()
        frozen = self._follow_stacks(params)
        self.tie(params)
        return replaced or frozen

    def weights(self, tensors: Columns) -> Weights:
        return Weights(tensors, self.members)

    @contextmanager
    def learning(self, params: TensorDictParams, *, may_batch: bool) -> Iterator[Weights]:
        """Yield the tensors of `params`, such that gradients reach them and the critics too.

        Within the block the critics hold rows of these, so that the same is true of any other
        use of a critic.
        """
        tensors = tensors_in(params)
        stacks = {key: t for key, t in tensors.items() if self.stacked and t.requires_grad}
        if not stacks or not torch.is_grad_enabled():
            yield self.weights(tensors)
            return
        owned = [member.tensors() for member in self.members]
        if may_batch and self.batches:
            weights = self.weights(tensors | fan_out_stacks(stacks, owned))
        else:
            weights = self.weights({key: t for key, t in tensors.items() if key not in stacks})
            for own, rows in zip(weights.each, fan_out_rows(stacks, owned), strict=True):
                own.update(rows)
        with ExitStack() as swaps:
            for member, own in zip(self.members, weights.each, strict=True):
                swaps.enter_context(member.using({key: own[key] for key in stacks}))
            yield weights

    def frozen_rows(self) -> list[Tensor]:
        """Return the frozen weights that an optimiser could move: rows of a stack that learns."""
        learning = [key for key, (_, learns) in self._stacks.items() if learns]
        owned = [member.tensors() for member in self.members]
        return [own[key] for own in owned for key in learning if not own[key].requires_grad]

    def first(self, weights: Weights, inputs: TensorDictBase, key: NestedKey) -> Tensor:
        """Return the first critic's output, as [1, ...]."""
        return _output(self.members[0], weights.each[0], inputs, key).unsqueeze(0)

    def looped(self, weights: Weights, inputs: TensorDictBase, key: NestedKey) -> Tensor:
        """Return the critics' outputs, as [critics, ...], running one after the other."""
        members = self.members[:1] * len(self.members) if self._copied else self.members
        parts = zip(members, weights.each, strict=True)
        return torch.stack([_output(member, own, inputs, key) for member, own in parts])

    def batched(
        self, weights: Weights, inputs: TensorDictBase, key: NestedKey, randomness: str
    ) -> Tensor:
        """Return what `looped` does, from one batched pass if the critics allow it and it pays."""
        if not self.batches:
            return self.looped(weights, inputs, key)

        def one(*own: Tensor) -> Tensor:
            return _output(self.members[0], dict(zip(weights.all, own, strict=True)), inputs, key)

        try:
            return torch.vmap(one, randomness=randomness)(*weights.all.values())
        except RuntimeError as error:
            if randomness == "error" and "randomness" in str(error):
                raise
            reason = str(error).splitlines()[0]
        outputs = self.looped(weights, inputs, key)  # raises if vmap was not to blame
        self._vmap_works = False
        warnings.warn(
            f"The critics run one after the other, since vmap cannot run them ({reason}). "
            "Pass deactivate_vmap=True to skip the attempt.",
            stacklevel=2,
        )
        return outputs

    def _inspect(self) -> None:
        first, *others = self.networks
        same = self._copied or all(_settings(other) == _settings(first) for other in others)
        self._alike = self.stacked and same
        self._random = any(isinstance(layer, RANDOM_MODULE_LIST) for layer in self.layers)

    def _stacks_in(self, params: TensorDictParams) -> Columns:
        tensors = tensors_in(params) if self.stacked else {}
        return {key: stack for key, stack in tensors.items() if isinstance(stack, nn.Parameter)}

    def _freeze_copies(self) -> None:
        first, *others = (member.tensors() for member in self.members)
        for own in others:
            for key, weight in own.items():
                if weight.requires_grad != first[key].requires_grad and weight.is_leaf:
                    weight.requires_grad_(first[key].requires_grad)

    def _follow_stacks(self, params: TensorDictParams) -> bool:
        """A stack that was frozen or thawed takes its rows along, and otherwise follows them."""
        owned, changed = [member.tensors() for member in self.members], False
        for key, stack in self._stacks_in(params).items():
            _, learned = self._stacks.get(key, (0, stack.requires_grad))
            if stack.requires_grad != learned:
                for own in owned:
                    own[key].requires_grad_(stack.requires_grad)
            stack.requires_grad_(any(own[key].requires_grad for own in owned))
            changed |= stack.requires_grad != learned
        return changed

    def _require_unshared(self) -> None:
        weights = [weight for network in self.networks for weight in network.parameters()]
        if len(set(weights)) < len(weights):
            raise InputError(
                "The critics now share a layer, but did not when the loss was built. "
                "Give each a layer of its own, or build a new loss."
            )


def copies(critic: nn.Module, count: int, actor: nn.Module) -> list[nn.Module]:
    """Return `critic` and others like it. What it shares with the actor, they share too.

    Permuting each axis of each weight gives another function, and keeps whatever initialisation
    the user chose: its scale, its zeros, its orthogonality.
    """
    shared = {id(part): part for part in (*actor.modules(), *tensors_of(actor).values())}
    others = [copy.deepcopy(critic, dict(shared)) for _ in range(count - 1)]
    for weight in (weight for other in others for weight in other.parameters()):
        if weight.requires_grad and id(weight) not in shared:
            for axis, size in enumerate(weight.shape):
                order = torch.randperm(size, device=weight.device)
                cycle = order.roll(1)[order.argsort()]  # leaves no entry in its place
                weight.data.copy_(weight.data.index_select(axis, cycle))
    return [critic, *others]


def _output(critic: Tied, tensors: Columns, inputs: TensorDictBase, key: NestedKey) -> Tensor:
    output = critic(tensors, inputs).get(key, None)
    if output is None:
        raise InputError(
            f"The critic writes {critic.network.out_keys}, not {key!r}. "
            "Name its output with loss.set_keys(state_action_value=...)."
        )
    return output


def _status(tensors: Iterable[Tensor]) -> list[tuple[int, bool]]:
    return [(tensor.data_ptr(), tensor.requires_grad) for tensor in tensors]


def _layout(tensors: Columns) -> dict[NestedKey, Any]:
    return {key: (t.shape, t.dtype, t.device, t.requires_grad) for key, t in tensors.items()}


def _settings(critic: nn.Module) -> list[Any]:
    """Describe all that decides a critic's function, other than its parameters and buffers."""
    return [
        (type(layer), layer.training, forward_hooks(layer), _attributes(layer))
        for layer in critic.modules()
    ]


def _attributes(layer: nn.Module) -> dict[str, Any]:
    return {
        name: value.tolist() if torch.is_tensor(value) and not value.is_meta else repr(value)
        for name, value in vars(layer).items()
        # TorchRL's MLP keeps the iterators that built it.
        if name not in MODULE_INTERNALS and not isinstance(value, Iterator)
    }
