"""The private names of Ray that keep it on this machine. It has no option for either."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


def without_dashboard_process() -> AbstractContextManager[None]:
    """With the dashboard and usage statistics off, Ray still starts the dashboard's process.

    That asks cloud metadata addresses where it runs, and reports that statistics are off.
    """
    from ray._private.node import Node

    return _replaced(Node, "start_api_server", lambda *_, **__: None)


def in_one_machine_mode() -> AbstractContextManager[None]:
    """Ray reads the variable for this mode only once, on import, which may be long past."""
    from ray._private import ray_constants

    return _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False)


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)  # raises, before Ray starts, if the name is gone
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
