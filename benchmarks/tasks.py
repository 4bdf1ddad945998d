"""The tasks that the learning benchmarks use, and the score over four of them."""

from typing import Any

import gymnasium as gym
import numpy as np

TASKS = {
    "HalfCheetah": "HalfCheetah-v5",
    "Hopper": "Hopper-v5",
    "Walker2d": "Walker2d-v5",
    "Ant": "benchmarks.tasks:AntWithoutContacts-v5",
    "LunarLander": "LunarLanderContinuous-v3",
    "finger-spin": "shimmy:dm_control/finger-spin-v0",
    "motor-current": "benchmarks.tasks:motor_current()",
}
# As in the papers, whose Ant neither observes contact forces nor pays for them.
if "AntWithoutContacts-v5" not in gym.registry:
    gym.register(
        "AntWithoutContacts-v5",
        gym.spec("Ant-v5").entry_point,
        max_episode_steps=1000,
        kwargs={"include_cfrc_ext_in_observation": False, "contact_cost_weight": 0},
    )
# TD3's returns after 1,000,000 steps, from its published results on the v4 tasks.
SCORE_OF_ONE = {"HalfCheetah": 10_574, "Hopper": 3226, "Walker2d": 3946, "Ant": 3942}


def score(returns: dict[str, Any]) -> Any:
    """Return the mean over the four tasks of a return, or of a curve, divided by TD3's."""
    return np.mean([np.divide(returns[name], one) for name, one in SCORE_OF_ONE.items()], axis=0)


def motor_current() -> Any:
    """Current control of a permanent magnet synchronous motor, in episodes of 1,000 steps."""
    import gym_electric_motor
    from gymnasium.wrappers import FlattenObservation, TimeLimit

    motor = gym_electric_motor.make("Cont-CC-PMSM-v0", visualization=())
    return TimeLimit(FlattenObservation(motor), 1000)
