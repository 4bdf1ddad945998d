"""The single environments inside Gymnasium's vector envs, which cast and keep what they return."""

import copy
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv

from modularl_td3.envs.casts import checked_leaf
from modularl_td3.errors import InputError
from modularl_td3.leaves import leaves

TRIAL_STEPS = 3


class CheckedMember(gym.ObservationWrapper):
    """Checks observations before they are cast. A copy outlasts the reset that follows an end."""

    def __init__(self, env: gym.Env, *, copies: bool) -> None:
        super().__init__(env)
        self._leaves, self._copies = list(leaves(env.observation_space)), copies

    def observation(self, observation: Any) -> Any:
        for leaf in self._leaves:
            checked_leaf(leaf, observation)
        return copy.deepcopy(observation) if self._copies else observation


def try_member(vector_env: AsyncVectorEnv, *, resets_in_step: bool) -> None:
    """Workers hide what their environments return, so take a few steps of one in this process."""
    try:
        env = vector_env.env_fns[0]()
    except Exception as error:  # the workers may hold a device that it needs
        raise InputError(
            "The observations of an AsyncVectorEnv cannot be checked, as one more of its "
            f"environments cannot be built ({error!r}). Return a single environment, and set "
            "workers for the processes."
        ) from error
    with closing(CheckedMember(env, copies=False)) as env:
        parts, actions = list(leaves(env.observation_space)), copy.deepcopy(env.action_space)
        actions.seed(0)
        env.reset(seed=0)
        for _ in range(TRIAL_STEPS):
            last, _, terminated, truncated, _ = env.step(actions.sample())
            if terminated or truncated:
                break
        before = copy.deepcopy(last)
        env.reset()
        for leaf in parts if resets_in_step else ():
            if not np.array_equal(
                checked_leaf(leaf, before), checked_leaf(leaf, last), equal_nan=True
            ):
                raise overwritten(leaf.key)


def overwritten(key: object) -> InputError:
    return InputError(
        f"the environment's reset writes into the array that its last step returned as {key!r}, "
        "so the final observation is lost. Return a copy from step, or use AutoresetMode.DISABLED."
    )
