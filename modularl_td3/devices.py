"""Devices. On an accelerator, each operation is a launch, and each read waits."""

from collections import defaultdict

import torch
from torch import Tensor

from modularl_td3.errors import InputError
from modularl_td3.internals.pytorch import copy_each


def resolve_device(device: torch.device | str) -> torch.device:
    """Return the device with its index filled in, or say why this machine cannot use it."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{device!r} is not a device. Use 'cpu', 'cuda' or 'cuda:1'.") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device is '{device}', but PyTorch finds {torch.cuda.device_count()} CUDA GPUs here. "
            "Use 'cpu', or check the driver and that this is a CUDA build of PyTorch."
        )
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device is '{device}', which cannot be used here. Use 'cpu'.") from error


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
