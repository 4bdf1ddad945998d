"""The tasks that the learning benchmarks use, and the score over four of them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Task:
    env: str
    env_kwargs: dict[str, Any] = field(default_factory=dict)


# As in the papers, whose Ant neither observes contact forces nor pays for them.
WITHOUT_CONTACTS = {"include_cfrc_ext_in_observation": False, "contact_cost_weight": 0}
TASKS = {
    "HalfCheetah": Task("HalfCheetah-v5"),
    "Hopper": Task("Hopper-v5"),
    "Walker2d": Task("Walker2d-v5"),
    "Ant": Task("Ant-v5", WITHOUT_CONTACTS),
    "plain-Ant": Task("Ant-v5"),
    "LunarLander": Task("LunarLanderContinuous-v3"),
    "finger-spin": Task("shimmy:dm_control/finger-spin-v0"),
    "motor-current": Task("benchmarks.tasks:motor_current()"),
}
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
