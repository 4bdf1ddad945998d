"""Whether an allocation fits into the free memory."""

import math
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from modularl_td3.errors import InputError

# Of cgroup versions 2 and 1. psutil sees the machine's memory, of which a container may get less.
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_memory(device: torch.device | str = "cpu") -> float:
    device = torch.device(device)
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return math.inf
    free = psutil.virtual_memory().available
    for file in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            free = min(free, int(Path(file).read_text()) - psutil.Process().memory_info().rss)
    return free


def require_memory(
    needed: int, device: torch.device | str, *, what: str, fix: str = "Lower buffer_size"
) -> None:
    """Refuse an allocation now that would otherwise kill the run once its pages are touched."""
    if needed > (free := free_memory(device)):
        raise InputError(
            f"{what} needs {needed:,} bytes ({needed / 2**30:,.1f} GiB), but {device} has "
            f"{free:,} bytes ({free / 2**30:,.1f} GiB) free. {fix}."
        )
