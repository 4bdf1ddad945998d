"""Log a weak, noisy controller to CSV, and learn a better policy from that file alone.

python -m examples.offline
"""

import csv
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

import modularl_td3 as td3

COLUMNS = {"observation": ["cos", "sin", "speed"], "action": "torque", "reward": "reward"}


def record(path: Path, episodes: int) -> float:
    """Swing up by pumping energy in, and catch with a PD law. Return the mean return."""
    noise, total = np.random.default_rng(0), 0.0
    with gym.make("Pendulum-v1") as env, path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["episode", "cos", "sin", "speed", "torque", "reward"])
        for episode in range(episodes):
            (cos, sin, speed), _ = env.reset(seed=episode)
            for _ in range(200):
                lacking = 15 * (1 - cos) - speed**2 / 2
                wanted = -8 * sin - 2 * speed if cos > 0.9 else np.sign(lacking * speed) / 2
                torque = np.clip(wanted + noise.normal(), -2, 2)
                following, reward, *_ = env.step([torque])
                table.writerow([episode, cos, sin, speed, torque, reward])
                (cos, sin, speed), total = following, total + float(reward)
    return total / episodes


def main(folder: Path, episodes: int = 100, steps: int = 20_000) -> tuple[float, float]:
    logged = record(folder / "log.csv", episodes)
    run = td3.train(
        None,
        recipe="td3-bc",
        dataset=folder / "log.csv",
        dataset_columns=COLUMNS,
        dataset_options={"action_low": -2, "action_high": 2},
        steps=steps,
        hidden_sizes=(64, 64),
        lr=1e-3,
        bc_alpha=10,
        out=folder / "run",
    )
    return logged, run.evaluate(50, env="Pendulum-v1", num_envs=50).mean().item()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print("Mean return: {:.0f} in the log, {:.0f} learned".format(*main(Path(folder))))
