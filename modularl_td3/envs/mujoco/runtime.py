"""Starting Warp quietly, and replaying its graphs in order with torch's own work."""

import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import mujoco_warp as mjw
import torch
import warp as wp

from modularl_td3.capture.cuda import garbage_collection_paused
from modularl_td3.console import working


def warp_device(device: torch.device) -> wp.Device:
    """Start Warp without its banner and module-load lines, and find torch's device in it."""
    if wp.config.log_level == wp.LOG_INFO:  # any other level is the user's choice
        wp.config.log_level = wp.LOG_WARNING
    if device.type == "cpu":
        _start_without_driver_notice()
    return wp.device_from_torch(device)


@functools.cache
def _start_without_driver_notice() -> None:
    """Warp's C library reports a missing CUDA driver on descriptor 2, even for a CPU run."""
    with tempfile.TemporaryFile("w+") as held:
        stderr = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            wp.init()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            held.seek(0)
            sys.stderr.writelines(line for line in held if "NVIDIA CUDA driver" not in line)


@contextmanager
def announcing_first_build(name: str, device: wp.Device) -> Iterator[None]:
    """Show a notice while kernels compile, unless they were built into this cache before."""
    # The prefix lets wp.clear_kernel_cache() remove the marker along with the kernels.
    kind = f"sm{device.arch}" if device.is_cuda else "cpu"
    marker = Path(wp.config.kernel_cache_dir, f"wp_built_{name}_{mjw.__version__}_{kind}")
    if marker.exists():
        yield
        return
    with working(f"Building the MuJoCo Warp kernels for {name} (first use only)"):
        yield
    with suppress(OSError):  # a read-only cache costs only a repeated notice
        marker.mkdir()


class Graph:
    """The Warp launches that `record` makes, captured without running. A call replays them."""

    def __init__(self, record: Callable[[], None], device: wp.Device) -> None:
        self._device = device
        undisturbed = garbage_collection_paused() if device.is_cuda else nullcontext()
        # On Warp's own stream, because CUDA cannot capture torch's default one.
        with undisturbed, wp.ScopedDevice(device), wp.ScopedCapture(device) as capture:
            record()
        self._graph = capture.graph

    def __call__(self) -> None:
        if self._device.is_cpu:
            wp.capture_launch(self._graph)
            return
        # Sharing torch's current stream orders both libraries' work with no synchronisation.
        stream = torch.cuda.current_stream(wp.device_to_torch(self._device))
        with wp.ScopedDevice(self._device):
            wp.capture_launch(self._graph, stream=_wrap_stream(stream))


@functools.cache
def _wrap_stream(stream: torch.cuda.Stream) -> wp.Stream:
    """Wrap each stream once: a wrapper that is collected unregisters the stream for all others."""
    return wp.stream_from_torch(stream)
