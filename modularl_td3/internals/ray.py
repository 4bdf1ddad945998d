"""The private names of Ray that keep it on this machine. It has no option for either."""

from contextlib import AbstractContextManager

from modularl_td3.internals.patching import replaced


def without_dashboard_process() -> AbstractContextManager[None]:
    """With the dashboard and usage statistics off, Ray still starts the dashboard's process.

    That asks cloud metadata addresses where it runs, and reports that statistics are off.
    """
    from ray._private.node import Node

    return replaced(Node, "start_api_server", lambda *_, **__: None)


def in_one_machine_mode() -> AbstractContextManager[None]:
    """Ray reads the variable for this mode only once, on import, which may be long past."""
    from ray._private import ray_constants

    return replaced(ray_constants, "ENABLE_RAY_CLUSTER", False)
