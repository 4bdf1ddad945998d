"""Gymnasium environments that train well enough, but would be evaluated wrongly."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium import wrappers

from modularl_td3.errors import InputError

NORMALISERS = (
    *(wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation),
    *(wrappers.NormalizeReward, wrappers.vector.NormalizeReward),
)


def warn_of_statistics(adapter: Any) -> None:
    for layer in _layers(adapter):
        if isinstance(layer, NORMALISERS):
            warnings.warn(
                f"The statistics of {type(layer).__name__} are not saved with the policy, and each "
                "evaluation starts them afresh. Use normalize=True for observations, and a fixed "
                "scale for rewards.",
                stacklevel=1,
            )


def require_new_instances(adapter: Any, build: Callable[[], Any]) -> None:
    """Or an evaluation would step the environment that is being trained on."""
    other = build()
    core = getattr(other.unwrapped, "envs", [other])[0].unwrapped  # of a SyncVectorEnv too
    if any(layer is core or layer is other.unwrapped for layer in _layers(adapter)):
        raise InputError(
            "the env function returned the same environment twice, but evaluation needs its own. "
            "Build a new one per call, or set eval_every to 0."
        )
    other.close()


def _layers(adapter: Any) -> Iterator[Any]:
    layer = adapter.envs[0] if hasattr(adapter, "envs") else adapter.vector_env
    while layer is not None:
        yield layer
        layer = vars(layer).get("env")
