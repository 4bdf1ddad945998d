"""The version of every stored format, and the migrations from each version to the next.

To change a format, append a function from the old contents to the new to its list, and store a
run of the new version in `tests/stored_runs`.
"""

import re
from collections.abc import Callable
from typing import Any

from modularl_td3.errors import InputError

Migration = Callable[[Any], Any]


FLAT_IMAGES = {"flat_images": True}  # version 1 had no convolutions


def _settings_with_flat_images(settings: dict[str, Any]) -> dict[str, Any]:
    return FLAT_IMAGES | settings


def _policy_with_sides(policy: Any) -> Any:
    """Version 1 had ReLU networks that observed every entry, flattened."""
    implied = {"activation": "relu", "layer_norm": False, "actor_keys": None, "critic_keys": None}
    policy["description"]["architecture"] |= implied | FLAT_IMAGES
    return policy


def _checkpoint_with_flat_images(state: dict[str, Any]) -> dict[str, Any]:
    """It also evaluated the actor itself, and kept no copy."""
    algorithm = state["algorithm"] | {"keeper": {"kept": None, "memory": {}}}
    return state | {"settings": state["settings"] | FLAT_IMAGES, "algorithm": algorithm}


def _count_steps_by_weight(state: dict[str, Any]) -> dict[str, Any]:
    """Adam had one count of steps, and numbered only the weights that were not frozen."""
    modules = dict(state["modules"])
    for name in [key.removesuffix(".steps") for key in modules if re.fullmatch(r"\w+\.steps", key)]:
        count = sum(key.startswith(f"{name}.means.") for key in modules)
        modules[f"{name}.steps"] = modules[f"{name}.steps"].expand(count)
        modules[f"{name}.omits_frozen"] = True
    return state | {"modules": modules}


MIGRATIONS: dict[str, list[Migration]] = {
    "settings": [_settings_with_flat_images],
    "policy": [_policy_with_sides],
    "checkpoint": [_checkpoint_with_flat_images],  # in 2, the loop's state has a version of its own
    "loop": [],
    "learner": [_count_steps_by_weight],
    "agent": [],
}


class NewerFormat(InputError):
    """What was stored is whole, and a later release can read it."""


def current(kind: str) -> int:
    """Return the version that this release writes."""
    return 1 + len(MIGRATIONS[kind])


def check(kind: str, version: object, *, source: object) -> None:
    """Refuse a version that this release cannot read. `source` names what has it."""
    if type(version) is not int or version < 1:
        raise InputError(
            f"{source} has format version {version!r}, but versions are whole numbers from 1 to "
            f"{current(kind)}. Restore the one that was written."
        )
    if version > current(kind):
        raise NewerFormat(
            f"{source} has format version {version}, which is newer than the {current(kind)} "
            "that this release reads. Upgrade modularl-td3."
        )


def upgrade(kind: str, contents: Any, version: int, *, source: object) -> Any:
    """Return contents of any released version in the current one."""
    check(kind, version, source=source)
    for migrate in MIGRATIONS[kind][version - 1 :]:
        contents = migrate(contents)
    return contents
