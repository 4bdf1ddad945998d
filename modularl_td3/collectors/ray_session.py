"""Connecting to Ray: to a cluster, or to a private one that stays on loopback."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from modularl_td3.children import with_variables
from modularl_td3.errors import InputError, import_extra
from modularl_td3.internals.ray import in_one_machine_mode, without_dashboard_process

OBJECT_STORE_BYTES = 256 * 2**20  # it holds only the batches and weights in transit
SECONDS_TO_CONNECT = 5
LOOPBACK = ("localhost", "127.0.0.1", "::1")


@contextmanager
def ray_session(address: str, *, cpus: int) -> Iterator[ModuleType]:
    """Yield `ray`, connected. On exit a private Ray ends, and a cluster keeps running."""
    ray = import_extra("ray", extra="ray", purpose="collecting with Ray")
    if ray.is_initialized():
        current = ray.get_runtime_context().gcs_address
        if address != current:
            raise InputError(
                f"the Ray address is {address!r}, but this process is connected to Ray at "
                f"{current!r} already. Pass that address, or call ray.shutdown() first."
            )
        yield ray
        return
    with ExitStack() as cleanup:
        cleanup.callback(ray.shutdown, wait_for_processes=True)
        if address == "local":
            _start_private(ray, cpus)
        else:
            _join(ray, address)
        yield ray


def _start_private(ray: ModuleType, cpus: int) -> None:
    environment = with_variables(
        RAY_USAGE_STATS_ENABLED="0",
        PYTHONPATH=os.pathsep.join(sys.path),  # workers import what the learner can
    )
    with without_dashboard_process(), environment, _on_loopback():
        _init(
            ray,
            "local",
            include_dashboard=False,
            num_cpus=cpus,
            num_gpus=0,
            resources={"TPU": 0},  # Ray would look a TPU up at a cloud metadata address
            object_store_memory=OBJECT_STORE_BYTES,
        )


def _join(ray: ModuleType, address: str) -> None:
    host, _, port = str(address).rpartition(":")
    host = host.strip("[]")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise InputError(
            f"the Ray address is {address!r}, but must be 'local' or the head node's HOST:PORT."
        )
    try:
        # Ray itself would retry for minutes.
        socket.create_connection((host, int(port)), SECONDS_TO_CONNECT).close()
        with _on_loopback() if host in LOOPBACK else ExitStack():
            _init(ray, address)
    except OSError as error:
        raise InputError(
            f"cannot reach Ray at {address} ({error}). Start it there with `ray start --head` and "
            "train on one of its nodes, or use the address 'local'."
        ) from error
    except (RuntimeError, ray.exceptions.RayError) as error:  # another version, or another token
        raise InputError(f"cannot join Ray at {address}: {error}") from error


def _init(ray: ModuleType, address: str, **options: Any) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    finally:
        if signal.getsignal(signal.SIGTERM) is not handler:  # Ray's exits at once
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Use Ray's one-machine mode. In any other it swaps 127.0.0.1 for the outward address."""
    for_its_processes = with_variables(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    with in_one_machine_mode(), for_its_processes:
        yield
