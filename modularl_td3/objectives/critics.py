"""An ensemble of critics whose weights are stacked, yet still belong to the user's modules."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, TensorDictParams
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from modularl_td3.columns import Columns, flat
from modularl_td3.errors import InputError
from modularl_td3.objectives.functional import as_params, install, point_at, run, tensors_of

MODULE_INTERNALS = set(vars(nn.Module()))


class Critics:
    """The critics of a loss, and the layout of the `params` that the loss keeps for them.

    Stacked: every entry of `params` is [critics, ...], and each critic's own tensors are views of
    its row. Critics that differ in shape, or share tensors with each other or with the actor, are
    not stacked: `params["0"]`, `params["1"]`, ... then hold their own tensors.
    """

    def __init__(
        self, members: list[TensorDictModuleBase], actor: nn.Module, *, copied: bool
    ) -> None:
        self.members = members
        self.in_keys = list(dict.fromkeys(key for member in members for key in member.in_keys))
        owned = [tensors_of(member) for member in members]
        identities = [id(tensor) for tensors in owned for tensor in tensors.values()]
        unshared = set(identities) - set(map(id, tensors_of(actor).values()))
        same_layout = all(_layout(tensors) == _layout(owned[0]) for tensors in owned)
        self.stacked = same_layout and 0 < len(unshared) == len(identities)
        alike = copied or all(_settings(member) == _settings(members[0]) for member in members)
        self.vectorised = self.stacked and alike and len(members) > 1

    def gather(self) -> TensorDictParams:
        """Build `params` from the critics' present weights."""
        owned = [tensors_of(member) for member in self.members]
        if not self.stacked:
            return as_params(
                {(str(i), key): t for i, tensors in enumerate(owned) for key, t in tensors.items()}
            )
        stacks = {}
        for key, first in owned[0].items():
            stack = torch.stack([tensors[key].detach() for tensors in owned])
            is_weight = isinstance(first, nn.Parameter)
            stacks[key] = nn.Parameter(stack, first.requires_grad) if is_weight else stack
        return as_params(stacks, len(owned))

    def link(self, params: TensorDictBase) -> None:
        """Make the critics use the memory of `params`."""
        for member, tensors in zip(self.members, self.split(flat(params)), strict=True):
            (point_at if self.stacked else install)(member, tensors)

    def split(self, tensors: Columns) -> list[Columns]:
        """Return each critic's part of the leaves of `params`."""
        indices = range(len(self.members))
        if self.stacked:
            rows = {key: stack.unbind() for key, stack in tensors.items()}
            return [{key: row[i] for key, row in rows.items()} for i in indices]
        return [{key[1:]: t for key, t in tensors.items() if key[0] == str(i)} for i in indices]

    def trainable(self, params: TensorDictBase) -> Columns:
        """Return the leaves of `params` such that gradients reach them and the critics too."""
        tensors = flat(params)
        if not self.stacked:
            return tensors
        owned = [tensors_of(member) for member in self.members]
        for key, stack in tensors.items():
            if stack.requires_grad:
                rows = [own[key] for own in owned if key in own]
                tensors[key] = _FanOut.apply(stack, *rows)
                if not torch.compiler.is_compiling():
                    _check_linked(stack, rows, len(owned))
        return tensors

    def first(self, tensors: Columns, inputs: TensorDictBase, key: NestedKey) -> Tensor:
        """Return the first critic's output, as [1, ...]."""
        own = {k: t[0] for k, t in tensors.items()} if self.stacked else self.split(tensors)[0]
        return _output(self.members[0], own, inputs, key).unsqueeze(0)

    def looped(self, tensors: Columns, inputs: TensorDictBase, key: NestedKey) -> Tensor:
        """Return the critics' outputs, as [critics, ...], running one after the other."""
        parts = zip(self.members, self.split(tensors), strict=True)
        return torch.stack([_output(member, own, inputs, key) for member, own in parts])

    def batched(
        self, tensors: Columns, inputs: TensorDictBase, key: NestedKey, randomness: str
    ) -> Tensor:
        """Return what `looped` does, from one batched pass if the critics allow it."""
        if not self.vectorised:
            return self.looped(tensors, inputs, key)
        try:
            return torch.vmap(
                lambda own: _output(self.members[0], own, inputs, key), randomness=randomness
            )(tensors)
        except RuntimeError as error:
            if randomness == "error" and "randomness" in str(error):
                raise
            reason = str(error).splitlines()[0]
        outputs = self.looped(tensors, inputs, key)  # raises if vmap was not to blame
        self.vectorised = False
        warnings.warn(
            f"The critics run one after the other, since vmap cannot run them ({reason}). "
            "Pass deactivate_vmap=True to skip the attempt.",
            stacklevel=2,
        )
        return outputs


def copies(critic: nn.Module, count: int, actor: nn.Module) -> list[nn.Module]:
    """Return `critic` and others like it. What it shares with the actor, they share too.

    Permuting each axis of each weight gives another function, and keeps whatever initialisation
    the user chose: its scale, its zeros, its orthogonality.
    """
    shared = {id(tensor): tensor for tensor in tensors_of(actor).values()}
    others = [copy.deepcopy(critic, dict(shared)) for _ in range(count - 1)]
    for weight in (weight for other in others for weight in other.parameters()):
        if weight.requires_grad and id(weight) not in shared:
            for axis, size in enumerate(weight.shape):
                order = torch.randperm(size, device=weight.device)
                cycle = order.roll(1)[order.argsort()]  # leaves no entry in its place
                weight.data.copy_(weight.data.index_select(axis, cycle))
    return [critic, *others]


class _FanOut(torch.autograd.Function):
    """Pass a stack through, and hand its gradient to the stack and to each of its rows."""

    @staticmethod
    def forward(ctx: Any, stack: Tensor, *rows: Tensor) -> Tensor:
        ctx.rows = len(rows)
        return stack.view_as(stack)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        # Copies, or the `.grad`s would share memory and accumulate twice.
        return gradient, *(gradient[i].clone() for i in range(ctx.rows))


def _output(critic: nn.Module, tensors: Columns, inputs: TensorDictBase, key: NestedKey) -> Tensor:
    output = run(critic, tensors, inputs).get(key, None)
    if output is None:
        raise InputError(
            f"The critic writes {critic.out_keys}, not {key!r}. "
            "Name its output with loss.set_keys(state_action_value=...)."
        )
    return output


def _check_linked(stack: Tensor, rows: list[Tensor], count: int) -> None:
    if sum(row.untyped_storage() is stack.untyped_storage() for row in rows) < count:
        warnings.warn(
            "A critic's weights were replaced after this loss was built, so only the loss's own "
            "parameters learn. Move networks with loss.to(...); give each loss its own critics.",
            stacklevel=2,
        )


def _layout(tensors: Columns) -> dict[NestedKey, Any]:
    return {key: (t.shape, t.dtype, t.device, t.requires_grad) for key, t in tensors.items()}


def _settings(critic: nn.Module) -> list[Any]:
    """Describe all that decides a critic's function, other than its parameters and buffers."""
    return [
        (
            type(layer),
            layer.training,
            [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()],
            {
                name: value.tolist()
                if torch.is_tensor(value) and not value.is_meta
                else repr(value)
                for name, value in vars(layer).items()
                # TorchRL's MLP keeps the iterators that built it.
                if name not in MODULE_INTERNALS and not isinstance(value, Iterator)
            },
        )
        for layer in critic.modules()
    ]
