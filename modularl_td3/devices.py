"""Devices. On an accelerator, each operation is a launch, and each read waits."""

from collections import defaultdict

import torch
from torch import Tensor

from modularl_td3.errors import InputError
from modularl_td3.internals.pytorch import copy_each

DRIVERS = {"12": 525, "13": 580}  # the oldest for each major release, from NVIDIA's release notes


def resolve_device(device: torch.device | str) -> torch.device:
    """Return the device with its index filled in, or say why this machine cannot use it."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{device!r} is not a device. Use 'cpu', 'cuda' or 'cuda:1'.") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device is '{device}', but PyTorch finds {torch.cuda.device_count()} CUDA GPUs here. "
            f"{_needed_driver()}Or use 'cpu'."
        )
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"device is '{device}', which cannot be used here. PyTorch says: {reason} "
            f"{_needed_driver() if device.type == 'cuda' else ''}Or use 'cpu'."
        ) from error


def _needed_driver() -> str:
    if not (build := torch.version.cuda):
        return "This build of PyTorch has no CUDA: install one that has. "
    driver = DRIVERS.get(build.partition(".")[0])
    needs = f"NVIDIA driver {driver} or later" if driver else "a recent NVIDIA driver"
    return f"This PyTorch is built for CUDA {build}, which needs {needs}. Check nvidia-smi. "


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
