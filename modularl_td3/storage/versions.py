"""The version of every stored format, and the migrations from each version to the next.

To change a format, append a function from the old contents to the new to its list, and store a
run of the new version in `tests/stored_runs`.
"""

from collections.abc import Callable
from typing import Any

from modularl_td3.errors import InputError

Migration = Callable[[Any], Any]

MIGRATIONS: dict[str, list[Migration]] = {
    "settings": [],
    "policy": [],
    "checkpoint": [],
    "loop": [],
    "learner": [],
    "agent": [],
}


def current(kind: str) -> int:
    """Return the version that this release writes."""
    return 1 + len(MIGRATIONS[kind])


def upgrade(kind: str, contents: Any, version: int, *, source: object) -> Any:
    """Return contents of any released version in the current one. `source` names them in errors."""
    if version > current(kind):
        raise InputError(
            f"{source} has format version {version}, which is newer than the {current(kind)} "
            "that this release reads. Upgrade modularl-td3."
        )
    for migrate in MIGRATIONS[kind][version - 1 :]:
        contents = migrate(contents)
    return contents
