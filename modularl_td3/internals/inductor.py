"""Inductor, the compiler behind the CUDA path. All of it is private to PyTorch."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx


def compile_graph(graph: fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
    """Random numbers come from torch's own generator, in the order of an eager run."""
    from torch import _inductor

    options: dict[str, Any] = {"fallback_random": True, "post_grad_custom_post_pass": _fixes()}
    if not _orders_draws():
        options["reorder_for_locality"] = False
    return _inductor.compile(graph, list(inputs), options)


def draws(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _orders_draws() -> bool:
    """False in torch 2.11."""
    from torch._inductor.fx_passes import post_grad

    return hasattr(post_grad, "_chain_random_ops_for_ordering")


@cache
def _fixes() -> Any:
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class Fixes(CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            _keep_old_values(graph)
            if not _orders_draws():
                _chain_draws(graph)

        def uuid(self) -> bytes:
            return get_hash_for_files((__file__,))

    return Fixes()


def _keep_old_values(graph: fx.Graph) -> None:
    """Copy an input before it is overwritten, if another input or a result is to get its value.

    Inductor writes all changed inputs at the end, in their order, and drops copies as needless.
    So `previous.copy_(current); current.copy_(new)` could leave `new` in both.
    """
    from torch._inductor.fx_utils import get_node_storage

    writes = [node for node in graph.nodes if node.target is torch.ops.aten.copy_.default]
    overwritten = set()

    def old_value(source: fx.Node) -> fx.Node:
        if get_node_storage(source) not in overwritten:
            return source
        with graph.inserting_before(writes[0]):
            old = graph.call_function(torch.ops.aten.clone.default, (source,))
        with source.meta["val"].fake_mode:
            old.meta["val"] = source.meta["val"].clone()
        return old

    for write in writes:
        target, source = write.all_input_nodes[0], write.all_input_nodes[-1]
        write.update_arg(1, old_value(source))
        overwritten.add(get_node_storage(target))
    results = graph.output_node()
    results.args = fx.map_arg(results.args, old_value)


def _chain_draws(graph: fx.Graph) -> None:
    """Make each draw wait for the one before it."""
    from torch._inductor.fx_passes.control_dependencies import preserve_node_ordering

    pairs = pairwise(filter(draws, graph.nodes))
    waits: Any = {later: [earlier] for earlier, later in pairs}
    preserve_node_ordering(graph, waits)
