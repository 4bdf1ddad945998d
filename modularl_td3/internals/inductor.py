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
    from torch._inductor.fx_passes import post_grad

    options: dict[str, Any] = {"fallback_random": True}
    if not hasattr(post_grad, "_chain_random_ops_for_ordering"):  # torch 2.11
        options |= {"reorder_for_locality": False, "post_grad_custom_post_pass": _chain_draws()}
    return _inductor.compile(graph, list(inputs), options)


def draws(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


@cache
def _chain_draws() -> Any:
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
    from torch._inductor.fx_passes.control_dependencies import preserve_node_ordering

    class ChainDraws(CustomGraphPass):
        """Makes each draw wait for the one before it."""

        def __call__(self, graph: fx.Graph) -> None:
            pairs = pairwise(filter(draws, graph.nodes))
            waits: Any = {later: [earlier] for earlier, later in pairs}
            preserve_node_ordering(graph, waits)

        def uuid(self) -> bytes:
            return get_hash_for_files((__file__,))

    return ChainDraws()
