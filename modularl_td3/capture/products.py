"""Sends each matrix product of a CPU graph the way that is quickest for its shape.

The choice follows from the shapes and the processor, never from a timing, so that every process
on a machine computes the same bits.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx

aten = torch.ops.aten

LEAST_FOR_ONEDNN = 2**21  # multiply-adds; a call costs more than one of MKL


@contextmanager
def quick_products(graph: fx.GraphModule, *, onednn: bool) -> Iterator[fx.GraphModule]:
    """Yield a graph to compile inside the block. It chooses as it is traced and meets shapes."""
    from torch._inductor.lowering import lowerings

    def product(left: Tensor, right: Tensor) -> Tensor:
        if left.ndim == 3 and left.stride(-1) != 1:
            # The gradient of stacked weights, which autograd is about to transpose. The two
            # transpositions cancel in the compiler.
            return _product(right.mT, left.mT, onednn).mT.contiguous()
        return _product(left, right, onednn)

    def biased_product(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return product(left, right) + bias  # the sum fuses with what follows

    replacements: dict[Any, Any] = {
        aten.mm.default: product,
        aten.bmm.default: product,
        aten.addmm.default: biased_product,
    }
    nodes = copy.deepcopy(graph.graph)
    for node in nodes.nodes:
        if node.op == "call_function" and not node.kwargs:
            node.target = replacements.get(node.target, node.target)
    handlers = {torch.ops.mkldnn._linear_pointwise.default: _call_onednn} if onednn else {}
    with mock.patch.dict(lowerings, handlers):
        yield fx.GraphModule(graph, nodes)


def _product(left: Tensor, right: Tensor, onednn: bool) -> Tensor:
    """[..., rows, inner] by [..., inner, columns]"""
    rows, inner, columns = *left.shape[-2:], right.shape[-1]
    if left.dtype != torch.float32:
        return left @ right
    # These are loops, which the compiler fuses with their neighbours.
    if inner == 1:
        return (left * right).contiguous()
    if 1 in (rows, columns) and left.stride(-1) == right.stride(-2) == 1:
        return (left.unsqueeze(-2) * right.mT.unsqueeze(-3)).sum(-1)

    if not onednn or rows * inner * columns < LEAST_FOR_ONEDNN:
        return left @ right
    if left.ndim == 2:
        return _by_onednn(left, right)
    if len(left) != 2:
        return left @ right
    # Unlike a stack, a choice between two results costs no copy.
    is_first = torch.arange(2)[:, None, None] == 0
    return torch.where(is_first, _by_onednn(left[0], right[0]), _by_onednn(left[1], right[1]))


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.mT, None, "none", [], "")


def _call_onednn(left: Any, weight: Any, *_: Any) -> Any:
    """Inductor's own lowering takes only frozen weights, and would copy a transposed one."""
    from torch._inductor import ir
    from torch._inductor.mkldnn_ir import LinearUnary, _create_output_node

    left, weight = map(ir.ExternKernel.realize_input, (left, weight))
    size = [left.get_size()[0], weight.get_size()[0]]
    call = LinearUnary(
        ir.FixedLayout(torch.device("cpu"), torch.float32, size),
        [ir.ExternKernel.require_contiguous(left), ir.ExternKernel.require_stride1(weight)],
        [None, "none", [-1], ""],
    )
    return ir.TensorBox.create(_create_output_node(call))
