"""Turns a trace into steps by running it once, so that shapes, strides and types are PyTorch's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from modularl_td3.capture.cpu.builder import Builder
from modularl_td3.capture.cpu.decompositions import decompositions, one_by_one
from modularl_td3.capture.cpu.formulas import C_TYPES
from modularl_td3.capture.cpu.indexing import INDEXING_RULES
from modularl_td3.capture.cpu.rules import RULES, elementwise
from modularl_td3.capture.cpu.steps import Step, TorchCall, View, buffers
from modularl_td3.capture.recorder import Recorder
from modularl_td3.capture.trace import Trace, as_traced
from modularl_td3.internals import pytorch

ALL_RULES = RULES | INDEXING_RULES


@dataclass
class Lowered:
    steps: list[Step]
    arguments: list[View]
    results: list[View]


def lower(trace: Trace) -> Lowered:
    builder = Builder()
    samples = [tensor.clone() for tensor in trace.arguments]
    for tensor in samples:
        builder.adopt(tensor, outside=False)
    arguments = _exposed(builder, samples)
    state = [tensor.detach() for tensor in trace.state]
    recorder = Recorder()
    try:
        with as_traced(), pytorch.intercept(partial(_lower, builder, recorder)):
            results = trace.graph.forward(*samples, *state)
    finally:
        recorder.spare_shared_streams()
        recorder.undo()
    _refuse_shared_memory(builder.steps)
    return Lowered(builder.steps, arguments, _exposed(builder, list(results)))


def map_leaves(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Change the tensors or views among an operation's arguments."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: map_leaves(item, kind, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(item, kind, change) for item in value]
    return value


def _lower(
    builder: Builder, recorder: Recorder, operation: Any, args: tuple, kwargs: dict[str, Any]
) -> Any:
    name = pytorch.name(operation)
    inside = pytorch.intercept(partial(_lower, builder, recorder))
    if name.startswith("_foreach_"):
        with inside:
            result = one_by_one(name.removeprefix("_foreach_"), args, kwargs)
        if result is not NotImplemented:
            return result
    elif composite := pytorch.composite(operation):  # from a decomposition, not from the graph
        with inside:
            return composite(*args, **kwargs)

    if torch.Tag.data_dependent_output in operation.tags:
        raise NotImplementedError(f"{operation} reads a tensor's values")
    given = pytorch.arguments(operation, args, kwargs)
    inputs, changed = pytorch.tensors(given), pytorch.written(operation, given)
    for tensor in inputs:
        builder.adopt(tensor, outside=True)
    changes_state = any(b.storage is not None for b in buffers(list(map(builder.view, changed))))
    has_effects = changes_state or torch.Tag.nondeterministic_seeded in operation.tags
    if has_effects:
        result = recorder.run(operation, args, kwargs, given)
    else:
        result = operation(*args, **kwargs)
    outputs = pytorch.tensors(result)
    new = [tensor for tensor in outputs if builder.adopt(tensor, outside=False)]
    if torch.Tag.inplace_view in operation.tags or (outputs and not new and not changed):
        return result  # a view
    if outputs and not has_effects and not any(t.numel() for t in outputs + changed):
        return result

    plain = outputs and outputs[0].numel() and all(t.dtype in C_TYPES for t in inputs + outputs)
    filled = name.startswith(("cat", "new_")) or all(tensor.numel() for tensor in inputs)
    if plain and operation in decompositions():
        with inside:
            parts = decompositions()[operation](*args, **kwargs)
            if parts is not NotImplemented:
                _copy_parts(result, parts)
                return result
    elif plain and filled and isinstance(result, Tensor) and "out" not in given:
        rule = ALL_RULES.get(name) or partial(elementwise, _functional(name))
        if rule(builder, result, given) is not NotImplemented:
            return result

    places = {n: builder.view(t) for n, t in enumerate(outputs) if any(t is u for u in new)}
    args, kwargs = map_leaves((args, kwargs), Tensor, builder.view)
    reads, writes = ([builder.view(tensor) for tensor in group] for group in (inputs, changed))
    builder.steps.append(TorchCall(operation, args, kwargs, reads, writes, places))
    return result


def _functional(name: str) -> str:
    """`add_` is `add`, and `__irshift__` is `rshift`."""
    return name.removeprefix("__i").strip("_")


def _copy_parts(result: Any, parts: Any) -> None:
    """Later views rely on the layout that PyTorch's own kernel gives."""
    pairs = [(result, parts)] if isinstance(result, Tensor) else zip(result, parts, strict=True)
    for whole, part in pairs:
        if whole is not None and part is not None:
            whole.copy_(part.reshape(whole.shape))


def _exposed(builder: Builder, tensors: list[Tensor]) -> list[View]:
    views = [builder.view(tensor) for tensor in tensors]
    for buffer in buffers(views):
        buffer.exposed = True
    return views


def _refuse_shared_memory(steps: list[Step]) -> None:
    """Steps are reordered on the assumption that a write to one buffer changes no other."""
    written = {buffer for step in steps for buffer in buffers(step.writes())}
    used = written | {buffer for step in steps for buffer in buffers(step.reads())}
    spans = [(b.storage.data_ptr(), b.nbytes, b in written) for b in used if b.storage is not None]
    for (start, size, first), (following, _, second) in combinations(sorted(spans), 2):
        if following < start + size and (first or second):
            raise NotImplementedError("it writes to memory that two separate tensors share")
