"""Whether an allocation fits into the free memory."""

import math
from pathlib import Path

import psutil
import torch

from modularl_td3.errors import InputError

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def require_room(needed: int, device: torch.device, *, what: str) -> None:
    """Refuse an allocation now that would otherwise kill the run once its pages are touched."""
    if device.type == "cpu":
        free = min(psutil.virtual_memory().available, _room_in_container())
    elif device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:
        return
    if needed > free:
        raise InputError(
            f"{what} needs {needed:,} bytes ({needed / 2**30:,.1f} GiB), but {device} has "
            f"{free:,} bytes ({free / 2**30:,.1f} GiB) free. Lower the capacity (buffer_size)."
        )


def _room_in_container() -> float:
    """psutil sees the machine's memory, of which a container may get less."""
    try:
        return int(CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss
    except (OSError, ValueError):  # no such file, or "max"
        return math.inf
