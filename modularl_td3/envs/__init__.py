"""Environments that step a whole batch at once: tensor tasks, MuJoCo Warp and Gymnasium.

Importing this package registers PendulumNoVel-v1 and CartPoleNoVel-v1 with Gymnasium.
"""

import gymnasium

gymnasium.register("PendulumNoVel-v1", f"{__name__}.no_velocity:pendulum", max_episode_steps=200)
gymnasium.register("CartPoleNoVel-v1", f"{__name__}.no_velocity:cart_pole", max_episode_steps=500)
