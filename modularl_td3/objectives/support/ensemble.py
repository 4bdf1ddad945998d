"""The actor, or the critics, of a loss: one pass through all of them, on any of their weights."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase, TensorDictParams
from torch import Tensor, nn

from modularl_td3 import devices
from modularl_td3.errors import InputError
from modularl_td3.internals.pytorch import constant_when_compiled, forward_hooks, registries
from modularl_td3.objectives.support.functional import Functional, evaluating
from modularl_td3.objectives.support.gradients import for_a_pass, has_hooks
from modularl_td3.objectives.support.params import tensors_in, tensors_of
from modularl_td3.objectives.support.recurrence import unrolling
from modularl_td3.objectives.support.sharing import one_call, reusing, shared_layers
from modularl_td3.objectives.support.views import ParameterViews

MODULE_INTERNALS = set(vars(nn.Module())) - {"training"}


class Weights(NamedTuple):
    """What a pass runs on. Only one that "learns" has gradients, and the networks' own mode."""

    use: Literal["learns", "evaluates", "normalises"]  # the last by the batch's own statistics
    target: TensorDictParams | None = None  # in place of the online weights
    held_out: TensorDictParams | None = None  # what is also in here gets no gradient


class Ensemble(ParameterViews):
    """`shared` are the layers that several of the loss's networks have in common."""

    def __init__(self, *arguments: Any, shared: list[nn.Module], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.shared = shared
        self.in_keys = list(dict.fromkeys(key for one in self.networks for key in one.in_keys))
        self._vmap_works = True

    def members(self) -> list[Functional]:
        """Follow the networks, once in a call, as that costs as much as a small pass."""
        with one_call() as call:
            for ensemble, members in call.followed:
                if ensemble is self:
                    return members
            call.followed.append((self, self.follow()))
            return call.followed[-1][1]

    def __call__(self, inputs: TensorDictBase, weights: Weights) -> TensorDictBase:
        """Return all that the first network writes."""
        members = self.members()[:1]
        with self._running(members, weights):
            return members[0](self.part(self._tensors(weights, as_rows=True), 0), inputs)

    def values(
        self,
        inputs: TensorDictBase,
        weights: Weights,
        key: NestedKey,
        first_only: bool,
        randomness: str | None,
    ) -> Tensor:
        """Return the networks' outputs, [networks, ...]. Without `randomness` they run in turn."""
        members = self.members()[: 1 if first_only else None]
        members = members[:1] * len(members) if self.copied else members
        inputs = inputs.select(*self.in_keys, strict=False)

        def output(member: Functional, tensors: dict[str, Tensor]) -> Tensor:
            if (value := member(tensors, inputs).get(key, None)) is None:
                raise InputError(
                    f"The critic writes {member.network.out_keys}, not {key!r}. "
                    "Name its output with loss.set_keys(state_action_value=...)."
                )
            return value

        def in_turn() -> Tensor:
            tensors = self._tensors(weights, as_rows=True)
            return torch.stack(
                [output(one, self.part(tensors, n)) for n, one in enumerate(members)]
            )

        def at_once() -> Tensor:
            batched = torch.vmap(lambda own: output(members[0], own), randomness=str(randomness))
            return batched(self._tensors(weights, as_rows=False))

        batches = randomness is not None and self._batches(members)
        with self._running(members, weights):
            return self._unless_vmap_fails(at_once, in_turn) if batches else in_turn()

    def _tensors(self, weights: Weights, *, as_rows: bool) -> dict[str, Any]:
        source = self.params if weights.target is None else weights.target
        tensors: dict[str, Any] = tensors_in(source)
        if weights.use != "learns":
            copied = weights.use == "normalises"  # so that the stored statistics stay as they are
            kept = registries(self.params)[1]
            return {
                k: t.clone() if copied and k in kept else t.detach() for k, t in tensors.items()
            }
        if weights.held_out is not None:
            others = set(tensors_in(weights.held_out).values())
            tensors = {name: t.detach() if t in others else t for name, t in tensors.items()}
        if self.stacked and torch.is_grad_enabled():
            rows = self.rows()
            if not torch.compiler.is_dynamo_compiling():
                found = for_a_pass([tensors[k] for k in rows], list(rows.values()), as_rows=as_rows)
                tensors.update(zip(rows, found, strict=True))
            elif self._have_own_rules():  # `torch.compile` takes one side, and `.grad` is shared
                tensors.update({k: own if as_rows else torch.stack(own) for k, own in rows.items()})
        return tensors

    @constant_when_compiled  # as traced code is told that no tensor has a hook
    def _have_own_rules(self) -> bool:
        rows = (row for own in self.rows().values() for row in own)
        return any(not row.requires_grad or has_hooks(row) for row in rows)

    @contextmanager
    def _running(self, members: list[Functional], weights: Weights) -> Iterator[None]:
        layers = [layer for member in members for layer in member.layers]
        resting = [] if weights.use == "learns" else layers
        if weights.use == "normalises":
            resting = [layer for layer in layers if not registries(layer)[1]]
        side = self if weights.use == "learns" else None
        reuse = reusing(self.shared, target=weights.target is not None, side=side)
        with evaluating(resting), unrolling(layers), reuse:
            yield

    def _batches(self, members: list[Functional]) -> bool:
        """Whether to use vmap. Our graphs choose as eager code does, to draw the same numbers."""
        if not (self.stacked and self._vmap_works) or len(members) == 1:
            return False
        if torch.compiler.is_dynamo_compiling():  # which cannot compare the networks' settings
            return self.copied
        on = next(iter(members[0].tensors.values())).device
        if len(members) == 2 and not devices.is_accelerator(on):
            return False  # vmap would cost more than it saves
        first = _settings(members[0])
        return self.copied or all(_settings(other) == first for other in members[1:])

    def _unless_vmap_fails(self, at_once: Callable, in_turn: Callable) -> Tensor:
        try:
            return at_once()
        except RuntimeError as error:
            if "randomness" in str(error):  # `set_vmap_randomness("error")` asks for this
                raise
            reason = str(error).splitlines()[0]
        outputs = in_turn()  # raises if vmap was not to blame
        self._vmap_works = False
        warnings.warn(
            f"The critics run one after the other, since vmap cannot run them ({reason}). "
            "Pass deactivate_vmap=True to skip the attempt.",
            stacklevel=2,
        )
        return outputs


def ensembles(actor: Any, critics: list[Any], *, copied: bool) -> tuple[Ensemble, Ensemble]:
    """Critics are stacked unless they differ in shape, or share a tensor with another network."""
    owned = [tensors_of(critic) for critic in critics]
    layouts = [
        {k: (t.shape, t.dtype, t.device, t.requires_grad) for k, t in o.items()} for o in owned
    ]
    tensors = [tensor for own in owned for tensor in own.values()]
    unshared = set(tensors) - set(tensors_of(actor).values())
    alike = all(layout == layouts[0] for layout in layouts)
    stacks = alike and bool(tensors) and len(unshared) == len(tensors)
    prefixes = None if stacks else [f"{index}." for index in range(len(critics))]
    shared = [] if stacks else shared_layers([actor, *critics])
    return (
        Ensemble([actor], "the actor", [""], shared=shared),
        Ensemble(critics, "critic {}", prefixes, copied=copied, shared=shared),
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


def _settings(critic: Functional) -> list[Any]:
    """Describe all that decides a critic's function, other than its parameters and buffers."""
    return [(type(layer), forward_hooks(layer), _attributes(layer)) for layer in critic.layers]


def _attributes(layer: nn.Module) -> dict[str, Any]:
    if isinstance(layer, TensorDictParams):  # whose entries are weights
        return {}
    return {
        name: _comparable(value)
        for name, value in vars(layer).items()
        # TorchRL's MLP keeps the iterators that built it.
        if name not in MODULE_INTERNALS and not isinstance(value, Iterator)
    }


def _comparable(value: Any) -> Any:
    """Reading a tensor's values would wait for a GPU, so two tensors count as different."""
    if isinstance(value, Tensor):
        return value.shape if value.is_meta else id(value)
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    return value.tolist() if hasattr(value, "tolist") else repr(value)
