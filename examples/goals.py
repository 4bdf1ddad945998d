"""Roll a ball to any place in a large hall, with a reward only for arriving.

It needs `pip install gymnasium-robotics`.
"""

from typing import Any

import modularl_td3 as td3

WALL, FLOOR = [1] * 11, [1, *[0] * 9, 1]

SETTINGS = {
    "env_kwargs": {"maze_map": [WALL, *[FLOOR] * 9, WALL], "continuing_task": False},
    "hindsight": 4,
    "steps": 30_000,
    "warmup_steps": 3000,
    "n_steps": 3,
    "lr": 1e-3,
    "batch_size": 128,
    "hidden_sizes": (64, 64),
    "normalize": True,
    "exploration_noise": 0.3,
    "eval_every": 30_000,
    "eval_episodes": 100,
}


def main(**settings: Any) -> float:
    run = td3.train("gymnasium_robotics:PointMaze_Open-v3", **SETTINGS | settings)
    return run.metrics[-1]["eval_success_rate"]


if __name__ == "__main__":
    print(f"Success rate: {main():.0%}")
