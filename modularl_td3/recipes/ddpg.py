"""DDPG (Lillicrap et al., 2016)."""

from typing import ClassVar

import modularl_td3 as td3


class DDPGRecipe(td3.ActorCriticRecipe):
    """The recipe `ddpg`: one critic, no smoothing and no delay."""

    exploration = "ou"
    exploration_noise = 0.2
    critic_weight_decay = 0.01

    presets: ClassVar = {"Pendulum-v1": td3.TD3Recipe.presets["Pendulum-v1"]}
