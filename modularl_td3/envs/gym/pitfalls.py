"""Environments that train well enough, but would be evaluated wrongly."""

import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium import Env, Wrapper, wrappers
from gymnasium.vector import AsyncVectorEnv
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv, VecNorm, VecNormV2

from modularl_td3.errors import InputError
from modularl_td3.internals.torchrl import serial_members, wrapped_env

NORMALISERS = (
    *(wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation),
    *(wrappers.NormalizeReward, wrappers.vector.NormalizeReward),
    *(VecNorm, VecNormV2),
)
NORMALISER_NAMES = re.compile(rf"\b({'|'.join(kind.__name__ for kind in NORMALISERS)})\b")


def warn_of_statistics(env: EnvBase) -> None:
    for name in dict.fromkeys(_normalisers(env)):
        warnings.warn(
            f"The statistics of {name} are not saved with the policy, and each evaluation starts "
            "them afresh. Use normalize=True for observations, and a fixed scale for rewards.",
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


def _normalisers(env: EnvBase) -> Iterator[str]:
    for layer in _layers(env):
        if isinstance(layer, NORMALISERS):
            if getattr(layer, "update_running_mean", True) and not getattr(layer, "frozen", False):
                yield type(layer).__name__
        elif isinstance(layer, ParallelEnv):  # other processes show only a description
            yield from NORMALISER_NAMES.findall(repr(layer))
        elif isinstance(layer, AsyncVectorEnv):
            yield from NORMALISER_NAMES.findall(layer.call("__str__")[0])


def _layers(env: Any) -> Iterator[Any]:
    """Walk through adapters, wrappers and transforms, and into the first of several members."""
    yield env
    if isinstance(env, Env) and not isinstance(env, Wrapper):  # what a task holds is its own affair
        return
    if isinstance(env, TransformedEnv):
        yield from env.transform.modules()
        inner = env.base_env
    elif isinstance(env, SerialEnv):
        inner = serial_members(env)[0]
    elif isinstance(members := vars(env).get("envs"), list) and members:
        inner = members[0]
    else:
        held = (vars(env).get(name) for name in ("vector_env", "simulator", "env"))
        inner = next((one for one in held if one is not None), wrapped_env(env))
    if hasattr(inner, "__dict__"):
        yield from _layers(inner)
