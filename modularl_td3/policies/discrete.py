"""Networks count a `Discrete` from 0, and Gymnasium from its space's `start`."""

from collections.abc import Mapping
from typing import Any

from gymnasium.spaces import Discrete
from torchrl.envs import EnvBase

from modularl_td3.envs.gym.single import GymnasiumEnvs
from modularl_td3.envs.gym.vector import GymnasiumVectorEnv
from modularl_td3.envs.tensor_env import TensorEnv
from modularl_td3.leaves import leaves
from modularl_td3.modules.entries import dotted

Offsets = Mapping[str, int]  # each start other than 0, under "action" or an entry's dotted key


def offsets_of(env: EnvBase | None) -> Offsets:
    observation: Any
    if isinstance(env, GymnasiumEnvs):
        observation, action = env.envs[0].observation_space, env.envs[0].action_space
    elif isinstance(env, GymnasiumVectorEnv):
        vector = env.vector_env
        observation, action = vector.single_observation_space, vector.single_action_space
    elif isinstance(env, TensorEnv):  # its `transition` gets the index itself
        observation, action = env.observation_space, None
    else:
        return {}
    spaces = {dotted(leaf.key): leaf.space for leaf in leaves(observation)} | {"action": action}
    return {
        name: int(space.start)
        for name, space in spaces.items()
        if isinstance(space, Discrete) and space.start
    }
