"""What tells an accelerator from the CPU: each operation is a launch, and each read waits."""

from collections import defaultdict

import torch
from torch import Tensor

from modularl_td3.internals.pytorch import copy_each


def is_accelerator(device: torch.device) -> bool:
    """Whether it pays to capture bookkeeping, and to compute what may not be needed."""
    return device.type != "cpu"


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy with one launch for each dtype, where the pairs are dense and laid out alike."""
    if targets and not is_accelerator(targets[0].device):
        copy_each(targets, sources)
        return
    groups: dict[tuple, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in zip(targets, sources, strict=True):
        into, out_of = groups[target.dtype, source.dtype]
        into.append(target)
        out_of.append(source)
    for into, out_of in groups.values():
        copy_each(into, out_of)
