"""`estimate_return` against true returns, for twelve controllers on each of two tasks.

Run `python -m benchmarks.estimation`. Each log is of the first controller, with noise.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro
from gymnasium.spaces import Box
from scipy.stats import spearmanr
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor

import modularl_td3 as td3
from benchmarks import RESULTS
from modularl_td3.bench.harness import Report

GAMMA, EPISODES, REPEATS = 0.98, 100, 20
NOISE = 0.3  # of half the action range
NEAR = NOISE / 2  # the root mean square by which a near policy differs from the logged controller


class Cart(td3.TensorEnv):
    """A mass with drag, to be brought to rest at 0. Gusts push it."""

    observation_space, action_space, max_episode_steps = Box(-9, 9, (2,)), Box(-1, 1, (1,)), 100

    def initial_state(self, random: object) -> dict[str, Tensor]:
        return {"x": random.uniform(-1, 1, 2)}

    def transition(self, state: dict[str, Tensor], action: Tensor) -> tuple:
        place, speed = state["x"].split(1, -1)
        reward = -(place**2 + 0.1 * speed**2 + 0.1 * action**2)
        speed = speed + 0.1 * (2 * action - 0.3 * speed * speed.abs() + torch.randn_like(speed) / 2)
        return {"x": torch.cat([place + 0.1 * speed, speed], -1)}, reward, False

    def observe(self, state: dict[str, Tensor]) -> Tensor:
        return state["x"]


def steer(stiffness: float, damping: float, bias: float, observation: Tensor) -> Tensor:
    place, speed = observation.split(1, -1)
    return (bias - stiffness * place - damping * speed).clamp(-1, 1)


def swing_up(pumping: float, stiffness: float, bias: float, observation: Tensor) -> Tensor:
    cos, sin, speed = observation.split(1, -1)
    lacking = 15 * (1 - cos) - speed**2 / 2  # energy, against standing upright
    balance = -stiffness * (sin.atan2(cos) + speed / 4)
    return (bias + balance.where(cos > 0.85, pumping * (lacking * speed / 4).tanh())).clamp(-2, 2)


# fmt: off
TASKS = {
    "Cart": (Cart, steer, [
        (0.5, 0.3, 0), (0.5, 0.5, 0), (0.7, 0.7, 0), (1, 1, 0), (0.3, 0.3, 0), (0.5, 0.15, 0),
        (0.8, 0.3, 0), (0.5, 0.3, 0.15), (0.5, 0.3, -0.3), (0.2, 0.6, 0), (0.7, 0.1, 0),
        (0.5, 0.3, 1.2),
    ]),
    "Pendulum-v1": ("Pendulum-v1", swing_up, [
        (1.2, 8, 0), (1.5, 8, 0), (2, 8, 0), (1, 8, 0), (0.8, 8, 0), (0.6, 8, 0), (0.4, 8, 0),
        (1.2, 12, 0), (1.2, 5, 0), (1.2, 8, 0.5), (1.2, 8, -0.9), (-2, 8, 0),
    ]),
}
# fmt: on


def policy_of(controller: Callable, gains: tuple) -> TensorDictModule:
    return TensorDictModule(partial(controller, *gains), ["observation"], ["action"])


def play(env: object, policy: TensorDictModule, seed: int, noise: float = 0) -> TensorDictBase:
    """The seed fixes the starts, and not the gusts."""
    batch = td3.make_env(env, num_envs=EPISODES, seed=seed)
    noisy = TensorDictSequential(policy, td3.GaussianNoise(batch.action_spec[0], sigma=noise))
    return batch.rollout(batch.max_episode_steps, noisy)


def true_return(env: object, policy: TensorDictModule, seed: int) -> float:
    """From the log's own starts. Only the cart has gusts to average over."""
    plays = [play(env, policy, seed) for _ in range(REPEATS if env is Cart else 1)]
    rewards = torch.cat(plays)["next", "reward"][..., 0]
    return float((rewards * GAMMA ** torch.arange(rewards.shape[1])).sum(1).mean())


def main(
    tasks: tuple[str, ...] = tuple(TASKS), seed: int = 0, out: Path = RESULTS
) -> list[tuple[float, float]]:
    """Judge each controller from one log, and play it. Return each task's two main figures.

    Args:
        tasks: those to measure.
        seed: of the log and of the critics.
        out: the folder for the tables.
    """
    report, results = Report("estimation", out), []
    for name in tasks:
        env, controller, gains = TASKS[name]
        policies = [policy_of(controller, one) for one in gains]
        torch.manual_seed(seed)
        log = play(env, policies[0], seed, NOISE)
        truths = np.array([true_return(env, policy, seed) for policy in policies])
        actions = torch.stack([policy(log.copy())["action"] for policy in policies])
        distances = (actions - actions[0]).square().mean((1, 2, 3)).sqrt() / log["action"].max()
        found = [td3.estimate_return(policy, log, gamma=GAMMA, seed=seed) for policy in policies]
        means, lows, highs = np.array([(one.mean, one.low, one.high) for one in found]).T
        figures = zip(gains, distances, truths, means, lows, highs, strict=True)
        rows = [[one, *(f"{figure:.4g}" for figure in rest)] for one, *rest in figures]
        report.table([name, "Distance", "True", "Estimate", "Low", "High"], rows)
        judged, errors = ~np.isnan(means), np.abs(means / truths - 1)
        near, held = distances.numpy() < NEAR, (lows <= truths) & (truths <= highs)
        results.append((spearmanr(means[judged], truths[judged])[0], errors[near].max()))
        report.text(
            f"Of {len(gains)} policies, {judged.sum()} are judged, with a rank correlation of "
            f"{results[-1][0]:.2f} and errors of at most "
            f"{errors[judged].max():.1%}. {held[judged].sum()} intervals hold the truth. The "
            f"{near.sum()} near the log err by at most {errors[near].max():.1%}."
        )
    report.finish()
    return results


if __name__ == "__main__":
    tyro.cli(main)
