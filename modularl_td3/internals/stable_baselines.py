"""The private attributes that Stable-Baselines3 writes into the "data" of a model.zip."""

from collections.abc import Mapping
from typing import Any


def space_shape(space: Mapping[str, Any]) -> Any:
    """Gymnasium's spaces keep it in a private attribute, and the oldest of Gym in a public one."""
    return space.get("_shape", space.get("shape"))


def last_observations(data: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return the last observation as the policy saw it, and as it was before `VecNormalize`."""
    return data.get("_last_obs"), data.get("_last_original_obs")
