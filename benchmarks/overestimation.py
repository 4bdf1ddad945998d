"""The TD3 paper's central claim: DDPG's critic overestimates its policy's value; TD3's does not.

Run `python -m benchmarks.overestimation`. A cut run goes on from its last measurement. The states
are those that the current policy visits, where the paper draws them from the replay buffer: one
episode then gives the true value of every state in it.
"""

import json
import math
from itertools import accumulate
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from matplotlib.figure import Figure
from tensordict import TensorDict

from benchmarks import RESULTS
from benchmarks.learning import curve_panels, legend_below, train_until
from modularl_td3.bench.harness import Report, number

ENV = "Hopper-v5"  # the paper shows the claim on Hopper and Walker2d
RECIPES = ("ddpg", "td3")
GAMMA = 0.99
SETTINGS = {
    "hidden_sizes": (64, 64),
    "batch_size": 128,
    "lr": 1e-3,
    "gamma": GAMMA,
    "warmup_steps": 1000,
    "eval_every": 0,
    "backend": "gymnasium",
    "threads": 1,
}
EPISODES = 5
# Episodes go on past the time limit, until a reward counts for a thousandth at the last state used.
EXTRA_STEPS = math.ceil(math.log(1e-3, GAMMA))

Values = dict[int, tuple[float, float]]  # the estimated and the true value, by step


def discounted_returns(rewards: list[float], gamma: float) -> list[float]:
    """Return each step's discounted sum of its own and all later rewards."""
    return list(accumulate(reversed(rewards), lambda later, reward: reward + gamma * later))[::-1]


def true_values(policy: Any, env_id: str, episodes: int) -> tuple[torch.Tensor, list[float]]:
    """Return the states that the policy visits within the time limit, and its return from each."""
    limit = gym.spec(env_id).max_episode_steps
    assert limit is not None
    states, values = [], []
    with gym.make(env_id, max_episode_steps=limit + EXTRA_STEPS) as env:
        for seed in range(episodes):
            observation, _ = env.reset(seed=seed)
            visited, rewards, done = [], [], False
            while not done:
                visited.append(torch.tensor(observation, dtype=torch.float32))
                action = policy(TensorDict(observation=visited[-1]))["action"]
                observation, reward, terminated, truncated, _ = env.step(action.numpy())
                rewards.append(float(reward))
                done = terminated or truncated
            states += visited[:limit]
            values += discounted_returns(rewards, GAMMA)[:limit]
    return torch.stack(states), values


@torch.no_grad()
def estimated_and_true(run: Any) -> tuple[float, float]:
    states, values = true_values(run.policy, ENV, EPISODES)
    batch = TensorDict(observation=states, batch_size=[len(states)])
    loss, _ = run.learner.loss.actor_loss(batch)  # the mean of -Q₁(s, π(s))
    return -loss.item(), float(np.mean(values))


def measure(path: Path, recipe: str, seed: int, stops: range) -> Values:
    """Train to each stop that has no measurement yet, and measure there."""
    file = path.with_suffix(".json")
    saved = json.loads(file.read_text()) if file.exists() else {}
    values = {int(step): tuple(pair) for step, pair in saved.items()}
    for stop in stops:
        if stop > max(values, default=0):
            run = train_until(stop, path, ENV, recipe=recipe, seed=seed, **SETTINGS)
            values[stop] = estimated_and_true(run)
            file.write_text(json.dumps(values))
    return values


def tabulate(report: Report, values: dict[str, dict[int, Values]], steps: list[int]) -> None:
    rows, bias = [], {}
    for recipe, by_seed in values.items():
        biases = []
        for seed, by_step in by_seed.items():
            biases.append(np.mean([by_step[step][0] - by_step[step][1] for step in steps]))
            rows.append([f"`{recipe}`", seed, *map(number, [*by_step[steps[-1]], biases[-1]])])
        bias[recipe] = float(np.mean(biases))
    last = f"at {steps[-1]:,} steps"
    report.table([ENV, "Seed", f"Estimated {last}", f"True {last}", "Mean bias"], rows)
    report.text(
        f"Values are means over the states of {EPISODES} episodes of the current policy. "
        f"The bias is estimated minus true, averaged over {len(steps)} moments of training."
    )
    for recipe, mean in bias.items():
        report.result(f"Bias of `{recipe}`, mean over seeds", mean, unit="")


def plot(values: dict[str, dict[int, Values]], steps: list[int]) -> Figure:
    titles = [f"{recipe.upper()} on {ENV}" for recipe in values]
    figure, panels = curve_panels(titles, "value: mean and range over seeds", sharey=True)
    for panel, by_seed in zip(panels, values.values(), strict=True):
        pairs = np.array([[by_step[step] for step in steps] for by_step in by_seed.values()])
        looks = {"critic's estimate": "C3", "true discounted return": "C0"}
        for curves, (label, color) in zip(pairs.T, looks.items(), strict=True):  # [steps, seeds]
            panel.plot(steps, curves.mean(1), color=color, marker=".", label=label)
            panel.fill_between(steps, curves.min(1), curves.max(1), color=color, alpha=0.2, lw=0)
    legend_below(figure)
    return figure


def main(
    seeds: tuple[int, ...] = (0, 1, 2),
    steps: int = 60_000,
    every: int = 10_000,
    out: Path = RESULTS,
) -> None:
    """Train both recipes with the same settings, and compare their critics with the truth.

    Args:
        seeds: the seeds to train with.
        steps: the length of each run.
        every: the steps between measurements.
        out: the folder for the runs, the table, the JSON and the plot.
    """
    if not 0 < every <= steps:
        raise SystemExit(f"--every is {every}, but must be from 1 to --steps, which is {steps}.")
    runs, stops = out / "overestimation-runs", range(every, steps + 1, every)
    values = {
        recipe: {seed: measure(runs / f"{recipe}-{seed}", recipe, seed, stops) for seed in seeds}
        for recipe in RECIPES
    }
    measured = [set(by_step) for by_seed in values.values() for by_step in by_seed.values()]
    shared_steps = sorted(set.intersection(*measured))
    report = Report("overestimation", out, packages=["mujoco"])
    tabulate(report, values, shared_steps)
    report.finish(settings=SETTINGS, estimated_and_true=values)
    plot(values, shared_steps).savefig(out / "overestimation.png")


if __name__ == "__main__":
    tyro.cli(main)
