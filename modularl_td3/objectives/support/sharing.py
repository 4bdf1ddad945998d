"""Runs a layer that several networks share, such as an encoder, once for each input."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from modularl_td3.internals.pytorch import overriding_call, times_changed


class Result(NamedTuple):
    origin: list[Any]  # the layer, the loss's list of shared ones, whether a target, the inputs
    changes: list[int]  # in place, of each input and weight by then
    side: object  # the networks that its gradient serves, or None
    outputs: list[Tensor]


class Call:
    """What the passes of one call of a loss have in common."""

    def __init__(self) -> None:
        self.followed: list[tuple[object, list[Any]]] = []  # each ensemble, and its members
        self.results: list[Result] = []
        self.copies: list[tuple[Tensor, Tensor]] = []  # of outputs, each with its original
        self.metadata: dict[str, Tensor] = {}  # of both losses, after `forward`


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None


_thread = _Thread()
_left_for = WeakIdKeyDictionary()  # by a pair: the results that its next pass may use


def in_a_call() -> bool:
    return _thread.call is not None


@contextmanager
def one_call() -> Iterator[Call]:
    """Join the call that is under way, or begin one. No weight may change during a call."""
    outer = _thread.call
    _thread.call = call = Call() if outer is None else outer
    try:
        yield call
    finally:
        _thread.call = outer


@contextmanager
def call_for(pair: TensorDictBase | None) -> Iterator[Callable[[TensorDictBase], TensorDictBase]]:
    """`one_call`, where passes that are called one by one hand their results on with their pairs.

    Yields a function that marks the pair which this pass returns.
    """
    is_alone = not (torch.compiler.is_dynamo_compiling() or in_a_call())

    def marked(result: TensorDictBase) -> TensorDictBase:
        if is_alone and call.results:
            _left_for[result] = call.results, call.copies
        return result

    with one_call() as call:
        if is_alone and pair is not None and pair in _left_for:
            call.results, call.copies = _left_for.pop(pair)
        yield marked


def shared_layers(networks: Sequence[nn.Module]) -> list[nn.Module]:
    """Return the outermost layers with weights that are part of more than one of the networks."""
    uses = Counter(layer for network in networks for layer in network.modules())

    def outermost(layer: nn.Module) -> Iterator[nn.Module]:
        is_container = type(layer).forward is nn.Module.forward
        if uses[layer] == 1 or is_container:
            for child in layer.children():
                yield from outermost(child)
        elif any(True for _ in layer.parameters()):
            yield layer

    return list(dict.fromkeys(layer for network in networks for layer in outermost(network)))


@contextmanager
def reusing(layers: list[nn.Module], *, target: bool, side: object) -> Iterator[None]:
    """Serve one pass of the loss whose shared layers these are."""
    if not layers:
        yield
        return
    owner = [layers, target]
    with one_call() as call, overriding_call(layers, partial(_reuse, call, owner, side)):
        yield


def _reuse(
    call: Call, owner: list, side: object, layer: Any, run: Any, *args: Any, **kwargs: Any
) -> Any:
    on_tensordict = isinstance(layer, TensorDictModuleBase)
    if kwargs or (on_tensordict and not (len(args) == 1 and isinstance(args[0], TensorDictBase))):
        return run(*args, **kwargs)
    inputs = [args[0].get(key, None) for key in layer.in_keys] if on_tensordict else list(args)
    if not all(value is None or isinstance(value, Tensor) for value in inputs):
        return run(*args)

    tensors = [value for value in inputs if value is not None]
    learns = torch.is_grad_enabled() and any(
        t.requires_grad for t in (*tensors, *layer.parameters())
    )
    originals = [_original(call, tensor) for tensor in tensors]
    origin = [layer, *owner, *originals]
    changes = [times_changed(tensor) for tensor in (*originals, *layer.parameters())]
    # Any result serves a pass that needs no gradient. Two losses never share one graph.
    known = [
        result.outputs
        for result in call.results
        if _identical(result.origin, origin) and result.changes == changes
        if not learns or result.side is (side or call)
    ]
    if not known:
        result = run(*args)
        outputs = [result.get(key, None) for key in layer.out_keys] if on_tensordict else [result]
        if not all(isinstance(t, Tensor) for t in outputs) or (
            on_tensordict and result is not args[0]
        ):
            return result
        call.results.append(Result(origin, changes, (side or call) if learns else None, outputs))
        known = [outputs]

    # Copies, since the next layer may work in place.
    copies = [(tensor if learns else tensor.detach()).clone() for tensor in known[-1]]
    call.copies += zip(copies, known[-1], strict=True)
    if on_tensordict:
        return args[0].update(dict(zip(layer.out_keys, copies, strict=True)))
    return copies[0]


def _original(call: Call, tensor: Tensor) -> Tensor:
    """The next layer may be shared too. Under `torch.compile` a change would not show."""
    if torch.compiler.is_dynamo_compiling() or times_changed(tensor):
        return tensor
    return next((original for copy, original in call.copies if copy is tensor), tensor)


def _identical(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(a is b for a, b in zip(one, other, strict=True))
