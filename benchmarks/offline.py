"""TD3+BC against plain TD3 on a noisy, half-trained policy's log, and fine-tuning after it.

Run `python -m benchmarks.offline`. What an earlier call finished is kept.
"""

import os
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import minari
import numpy as np
import tyro
from minari.data_collector import EpisodeBuffer

import modularl_td3 as td3
from benchmarks import RESULTS
from modularl_td3.bench.harness import Report, number

ENV = "Hopper-v5"
HALF_TRAINED = 1200  # TD3 ends near 3,200
NOISE = 0.2
LOGGED_STEPS = 50_000
EPISODES = 20
SMALL: dict[str, Any] = {"hidden_sizes": (128, 128), "batch_size": 128, "threads": 1}
BEHAVIOUR = SMALL | {"recipe": "td3-modern", "eval_every": 2000, "eval_episodes": 3}
BEHAVIOUR |= {"lr_decay_updates": 0, "average_updates": 2000}
BEHAVIOUR |= {"seed": 11}  # seed 0 stayed near 425 for 60,000 steps
FINE_TUNING: dict[str, Any] = {"batch_size": 128, "threads": 1, "warmup_steps": 3000}
FINE_TUNING |= {"eval_every": 1000, "eval_episodes": 5}


def finished(out: Path, **settings: Any) -> td3.Run:
    if (out / "settings.toml").exists():
        return td3.resume(out, quiet=True)
    return td3.train(ENV, out=out, quiet=True, **settings)


def recorded(folder: Path) -> Path:
    """Train a policy half-way, and return the folder of a Minari log of its noisy episodes."""
    name, root = "hopper/noisy-v0", folder / "minari"
    if (root / name).exists():
        return root / name
    os.environ["MINARI_DATASETS_PATH"] = str(root)
    run = finished(folder / "behaviour", stop_at_return=HALF_TRAINED, **BEHAVIOUR)
    policy, noise = run.policy, np.random.default_rng(0)
    episodes: list[EpisodeBuffer] = []
    with gym.make(ENV) as env, warnings.catch_warnings(action="ignore"):  # of missing metadata
        while sum(map(len, episodes)) < LOGGED_STEPS:
            episodes.append(noisy_episode(env, policy, noise))
        minari.create_dataset_from_buffers(name, episodes, env=env)
    return root / name


def noisy_episode(env: gym.Env, policy: Any, noise: np.random.Generator) -> EpisodeBuffer:
    observations, steps, done = [env.reset(seed=int(noise.integers(2**31)))[0]], [], False
    while not done:
        action = policy.predict(observations[-1])
        action = np.clip(action + noise.normal(0, NOISE, action.shape), -1, 1).astype(np.float32)
        observation, reward, terminated, truncated, _ = env.step(action)
        observations.append(observation)
        steps.append((action, reward, terminated, truncated))
        done = terminated or truncated
    names = ("actions", "rewards", "terminations", "truncations")
    columns: dict[str, Any] = dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))
    return EpisodeBuffer(observations=np.array(observations), **columns)


def mean_return(log: Path) -> float:
    """From Minari's own reader."""
    episodes = minari.MinariDataset(log / "data").iterate_episodes()
    return float(np.mean([episode.rewards.sum() for episode in episodes]))


def measure(
    folder: Path, log: Path, seed: int, updates: int, online_steps: int
) -> dict[str, float]:
    scores = {"The log": mean_return(log)}
    offline = SMALL | {"dataset": log, "offline": True, "steps": updates, "eval_every": 0}
    for recipe in "td3", "td3-bc":
        run = finished(folder / recipe, recipe=recipe, seed=seed, **offline)
        scores[f"`{recipe}`"] = run.evaluate(EPISODES, num_envs=EPISODES).mean().item()
    online = FINE_TUNING | {"init_from": run.path, "steps": online_steps}
    for name, changed in {"Fine-tuned": {}, "Without the anchor": {"anchor_updates": 0}}.items():
        tuned = finished(folder / name.lower().replace(" ", "-"), seed=seed, **online, **changed)
        returns = [row["eval_return"] for row in tuned.metrics if row["updates"]]
        scores |= {f"{name}: lowest": min(returns), f"{name}: mean": float(np.mean(returns))}
    return scores


def main(
    seeds: tuple[int, ...] = (0, 1, 2),
    updates: int = 150_000,
    online_steps: int = 13_000,
    out: Path = RESULTS,
) -> None:
    """Record a log, train on it offline, and fine-tune the result with `td3`.

    Args:
        seeds: of the offline runs and their fine-tuning. The log is always the same.
        updates: the length of each offline run.
        online_steps: the length of each fine-tuning.
        out: the folder for the logs, the runs, the table and the JSON.
    """
    runs = out / "offline-runs"
    log = recorded(runs)
    scores = {seed: measure(runs / str(seed), log, seed, updates, online_steps) for seed in seeds}
    report = Report("offline", out, packages=["mujoco", "minari"])
    rows = [[name, *(number(scores[s][name]) for s in seeds)] for name in scores[seeds[0]]]
    report.table([ENV, *(f"Seed {seed}" for seed in seeds)], rows)
    report.text(
        f"An offline run's return is its last policy's mean over {EPISODES} episodes. Fine-tuning "
        "shows the lowest and the mean of its evaluations once it has begun to learn."
    )
    report.finish(returns=scores)


if __name__ == "__main__":
    tyro.cli(main)
