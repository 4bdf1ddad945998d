"""Turns a step's operations into a flat graph, with all its state as inputs."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from modularl_td3.capture.faults import Obstacle
from modularl_td3.capture.recorder import Recorder
from modularl_td3.capture.tracer import Source, Tracer
from modularl_td3.internals.pytorch import storage_id


@dataclass(frozen=True)
class Trace:
    """`graph(*arguments, *state)` does what the step did, and changes `state` in place."""

    graph: fx.GraphModule
    used: list[int]  # the positions of those arguments of the step that the graph takes
    arguments: list[Tensor]  # examples of them
    state: list[Tensor]  # shares memory with the tensors that the step closed over
    undo: Callable[[], None]  # takes back a run of the graph

    @property
    def generators(self) -> list[torch.Generator]:
        """The step's own random generators, which are the graph's only constants."""
        nodes = self.graph.graph.find_nodes(op="get_attr")
        return [getattr(self.graph, node.target) for node in nodes]


def as_graph(tracer: Tracer, kept: dict[Source, Tensor]) -> Trace:
    """The results in `kept` are not computed, but taken as state, as a later call finds them."""
    graph, arguments = fx.Graph(), tracer.arguments
    constants = {f"constant_{n}": one for n, one in enumerate([*tracer.constants, *kept.values()])}
    names = dict(zip(kept, list(constants)[len(tracer.constants) :], strict=True))
    nodes = {
        Source("argument", n): graph.placeholder(f"argument_{n}") for n in range(len(arguments))
    }

    def node(value: Any) -> Any:
        if not isinstance(value, Source):
            return list(map(node, value)) if isinstance(value, list) else value
        if value.kind == "constant" or value in kept:
            return graph.create_node("get_attr", names.get(value, f"constant_{value.number}"))
        if value not in nodes:
            whole = node(value._replace(path=value.path[:-1]))
            nodes[value] = graph.call_function(getitem, (whole, value.path[-1]))
        return nodes[value]

    homes = {one.device for one in (*arguments, *tracer.constants) if isinstance(one, Tensor)}
    for number, (operation, args, kwargs) in enumerate(tracer.operations):
        named = {name: node(value) for name, value in kwargs.items()}
        if number in tracer.scalars and len(homes) == 1:
            named["device"] = next(iter(homes))
        nodes[Source("result", number)] = graph.call_function(operation, tuple(node(args)), named)
    graph.output(tuple(node(tracer.results)))

    state = _lift_state(graph, constants, tracer.recorder)
    module, inputs = _tidy(graph, constants)
    used = [index for index in inputs if index < len(arguments)]
    state = [state[index - len(arguments)] for index in inputs[len(used) :]]
    return Trace(module, used, [arguments[index] for index in used], state, tracer.recorder.undo)


def as_traced() -> AbstractContextManager:
    """The modes in which to run a graph's operations. Its casts are already among them.

    No tensor requires a gradient, but an LSTM returns its workspace only if gradients are enabled.
    """
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return _without_autocast()
    return nullcontext() if torch.is_grad_enabled() else torch.set_grad_enabled(True)


@contextmanager
def _without_autocast() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False), as_traced():
        yield


def _lift_state(graph: fx.Graph, constants: dict[str, Any], recorder: Recorder) -> list[Tensor]:
    """Turn the graph's constants into inputs, so that it holds no values and can be cached."""
    # By storage, then by view of it: `weight` and `weight.data` must become one input.
    users: dict[int, dict[tuple, list[fx.Node]]] = defaultdict(lambda: defaultdict(list))
    for node in graph.nodes:
        tensor = constants[node.target] if node.op == "get_attr" else None
        if isinstance(tensor, Tensor):
            view = (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)
            users[storage_id(tensor)][view].append(node)

    state: list[Tensor] = []
    body = next(node for node in graph.nodes if node.op != "placeholder")
    start = graph.create_node("call_function", torch.ops.aten.alias.default, (None,))
    body.prepend(start)  # marks the end of the inputs while `body` itself may be erased

    def add_input(tensor: Tensor) -> fx.Node:
        state.append(tensor.detach())
        with graph.inserting_before(start):
            return graph.placeholder(f"state_{len(state)}")

    for views in users.values():
        tensors = [constants[str(nodes[0].target)] for nodes in views.values()]
        # Inputs are taken not to overlap, so views of memory that is written share one input.
        whole = None
        if len(views) > 1 and recorder.wrote(tensors[0]):
            if len({tensor.dtype for tensor in tensors}) > 1:
                raise Obstacle("it writes to memory that holds several dtypes")
            whole = add_input(tensors[0].new_empty(0).set_(tensors[0].untyped_storage()))
        for (view, nodes), tensor in zip(views.items(), tensors, strict=True):
            if whole is None:
                source = add_input(tensor)
            else:
                with graph.inserting_after(start):
                    as_strided = torch.ops.aten.as_strided.default
                    source = graph.call_function(as_strided, (whole, list(view[0]), *view[1:3]))
            for node in nodes:
                node.replace_all_uses_with(source)
                graph.erase_node(node)
    graph.erase_node(start)
    return state


def _tidy(traced: fx.Graph, constants: dict[str, Any]) -> tuple[fx.GraphModule, list[int]]:
    """Copy the live code into a plain graph. Also return the positions of the inputs it kept."""
    traced.eliminate_dead_code(lambda n: n.is_impure() or "batch_norm" in str(n.target))
    inputs = [node for node in traced.nodes if node.op == "placeholder"]
    kept = [index for index, node in enumerate(inputs) if node.users]
    graph = fx.Graph()
    copies = {inputs[index]: graph.placeholder(f"input_{n}") for n, index in enumerate(kept)}
    # After `x.detach().t_()`, the two are no longer one tensor.
    reshapes = any(torch.Tag.inplace_view in getattr(n.target, "tags", ()) for n in traced.nodes)
    for node in traced.nodes:
        if node.target is torch.ops.aten.detach.default and not reshapes:
            copies[node] = copies[node.args[0]]
        elif node.op == "output":
            graph.output(tuple(copies[result] for result in node.all_input_nodes))
        elif node.op != "placeholder":
            # Fresh names, so that the code, which keys the cache, says nothing of what was dropped.
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
    return fx.GraphModule(constants, graph), kept
