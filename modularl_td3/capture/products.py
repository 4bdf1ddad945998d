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

LEAST_FOR_ONEDNN = 2**20  # multiply-adds; a call costs more than one of MKL


@contextmanager
def quick_products(graph: fx.GraphModule, *, onednn: bool) -> Iterator[fx.GraphModule]:
    """Yield a graph to compile inside the block. It chooses as it is traced and meets shapes."""
    from torch._inductor import ir, lowering, mkldnn_ir

    def product(left: Tensor, right: Tensor) -> Tensor:
        return _product(left, right, onednn)

    def biased_product(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return _product(left, right, onednn) + bias  # the sum fuses with what follows

    replacements: dict[Any, Any] = {
        aten.mm.default: product,
        aten.bmm.default: product,
        aten.addmm.default: biased_product,
    }
    nodes = copy.deepcopy(graph.graph)
    for node in nodes.nodes:
        if node.op == "call_function" and not node.kwargs:
            node.target = replacements.get(node.target, node.target)

    # Inductor's own handling of oneDNN's product is for frozen weights only.
    def call_onednn(*arguments: Any) -> Any:
        return ir.TensorBox.create(mkldnn_ir.LinearUnary.create(*arguments))

    handlers = {torch.ops.mkldnn._linear_pointwise.default: call_onednn} if onednn else {}
    with mock.patch.dict(lowering.lowerings, handlers):
        yield fx.GraphModule(graph, nodes)


def _product(left: Tensor, right: Tensor, onednn: bool) -> Tensor:
    """[..., rows, inner] by [..., inner, columns]"""
    rows, inner, columns = *left.shape[-2:], right.shape[-1]
    if left.dtype != torch.float32:
        return left @ right
    # A product with a vector is a loop that the compiler can fuse with its neighbours.
    if inner == 1:
        return (left * right).contiguous()
    if columns == 1:
        return (left * right.mT).sum(-1, keepdim=True)
    if rows == 1:
        return (left.mT * right).sum(-2, keepdim=True)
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
