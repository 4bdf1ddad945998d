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


def _settings_of_version_3(settings: dict[str, Any]) -> dict[str, Any]:
    """Version 2 never balanced the action, and stored a noise_clip where there was no noise."""
    settings = {"balance_action": False} | settings if settings.get("normalize") else settings
    is_idle = settings.get("policy_noise") == 0
    return {name: value for name, value in settings.items() if name != "noise_clip" or not is_idle}


def _loop_with_transforms(state: dict[str, Any]) -> dict[str, Any]:
    """Replay had fixed parts, and an offline run counted its updates in a batch of no steps."""
    settings, algorithm, batch = state["settings"], dict(state["algorithm"]), state["unlearned"]
    if (old := algorithm.pop("memories", None)) is not None:
        transforms = {"Frames": old.get("frames"), "Relabel": old.get("hindsight")}
        if "waiting" in old:
            transforms["DropTimeOuts"] = {"held": old["waiting"]}
        if settings.get("n_steps", 1) > 1:
            envs = len(old["nstep"]["held"].get("action", ()))
            transforms["NStep"] = old["nstep"] | {"env_shape": [envs]}
        transforms = {name: one for name, one in transforms.items() if one is not None}
        algorithm["replay"] = {"buffers": old["buffers"], "transforms": transforms}
        algorithm["logged_rows"] = algorithm["log"].pop("rows") if "log" in algorithm else 0
    pending = 0 if batch is None else batch["action"].shape[:2].numel()
    added = {"pending": pending, "awaits_an_end": False}
    return state | {"settings": _settings_of_version_3(settings), "algorithm": algorithm} | added


MIGRATIONS: dict[str, list[Migration]] = {
    "settings": [_settings_with_flat_images, _settings_of_version_3],
    "policy": [_policy_with_sides],
    "checkpoint": [_checkpoint_with_flat_images],  # in 2, the loop's state has a version of its own
    "loop": [_loop_with_transforms],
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
