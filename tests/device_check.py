"""Proves without a GPU that a step never needs the host."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class StaysOnDevice(TorchDispatchMode):
    """Run a step on `meta` tensors under this mode.

    `meta` itself refuses to give up values; the mode adds what it would let through.
    """

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in INDEXING:
            masks = [i for i in args[1] if i is not None and i.dtype == torch.bool]
            assert not masks, f"boolean indexing in {func}"
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves((args, kwargs, result)):
            if isinstance(leaf, torch.Tensor) and leaf.ndim:
                assert leaf.device.type != "cpu", f"{func} touches a CPU tensor {leaf.shape}"
        return result
