"""Names a library whose release is too old. A simulator's own pins can leave one installed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

from modularl_td3.errors import InputError

OLDEST = {"torch": (2, 11), "torchrl": (0, 15), "tensordict": (0, 15), "gymnasium": (1, 1)}
OPTIONAL = {"mujoco-warp": (4, 2)}


def require_version(package: str) -> None:
    oldest = (OLDEST | OPTIONAL)[package]
    try:
        installed = metadata.version(package)
    except metadata.PackageNotFoundError:  # it may be on the path all the same
        return
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) < oldest:
        fix = "use backend='gymnasium'" if package in OPTIONAL else "train in another environment"
        raise InputError(
            f"{package} {installed} is installed, but this needs {'.'.join(map(str, oldest))} or "
            f"later. Upgrade it. If a simulator pins it, {fix}: see the versions in docs/gpu.md."
        )


@contextmanager
def blaming_old_releases() -> Iterator[None]:
    """Surround imports, which fail on a name that an old release lacks."""
    try:
        yield
    except (ImportError, AttributeError):
        for package in OLDEST:
            require_version(package)
        raise
