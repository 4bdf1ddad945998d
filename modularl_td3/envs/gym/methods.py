"""Reaching a method of the task behind a batched environment, such as a goal's reward."""

from collections.abc import Callable
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv

from modularl_td3.envs.gym.single import GymnasiumEnvs
from modularl_td3.envs.gym.vector import GymnasiumVectorEnv
from modularl_td3.envs.simulators.adapter import SimulatorEnv
from modularl_td3.envs.simulators.contracts import attribute
from modularl_td3.internals.torchrl import serial_members


def env_method(env: EnvBase, name: str) -> Callable[..., Any] | None:
    """Return the first environment's method, of its outermost wrapper that has one, or None."""
    if isinstance(env, GymnasiumEnvs):
        return attribute(env.envs[0], name)
    if isinstance(env, SimulatorEnv):
        return attribute(env.simulator, name)
    if isinstance(env, TransformedEnv):
        return env_method(env.base_env, name)
    if isinstance(env, SerialEnv):
        return env_method(serial_members(env)[0], name)
    if isinstance(env, ParallelEnv):
        return env_method(env.create_env_fn[0](), name)
    if not isinstance(env, GymnasiumVectorEnv):
        return getattr(env, name, None)
    if (own := attribute(env.vector_env, name)) is not None:
        return own
    inner = env.vector_env.unwrapped
    if isinstance(inner, SyncVectorEnv):
        return attribute(inner.envs[0], name)
    # Asking for an attribute that is missing would end the workers.
    if isinstance(inner, AsyncVectorEnv) and inner.call("has_wrapper_attr", name)[0]:
        # So would an error in the method. It may need its env open, which lives as long as it.
        return attribute(inner.env_fns[0](), name)
    return None
