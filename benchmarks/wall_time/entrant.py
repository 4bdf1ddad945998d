"""One contender's run, in a process of its own. Its clock stands while it is evaluated."""

import json
import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.peers import workload
from benchmarks.tasks import TASKS

MARKS = 6  # evaluations, evenly spread over the time
EPISODES = 5
EVALUATION_SEED = 1_000_000
PEERS_WARMUP_STEPS = 10_000  # as RL Zoo has it for these tasks, and as `td3` does

Predict = Callable[[np.ndarray], np.ndarray]


class Stopwatch:
    def __init__(self, task: str, started: float, seconds: float) -> None:
        self._task, self._started, self._between = task, started, seconds / MARKS
        self.rows: list[dict[str, float]] = []

    def goes_on(self, step: int, policy: Callable[[], Predict]) -> bool:
        """Evaluate the policy if a mark has passed. Say whether there is time left."""
        now = time.time()
        seconds = now - self._started
        if seconds >= (len(self.rows) + 1) * self._between:
            self.rows.append({"seconds": seconds, "step": step, "return": self._mean(policy())})
            self._started += time.time() - now
        return len(self.rows) < MARKS

    def _mean(self, predict: Predict) -> float:
        envs = gym.make_vec(self._task.rpartition(":")[2], EPISODES, "sync")
        observations, _ = envs.reset(seed=EVALUATION_SEED)
        returns, running = np.zeros(EPISODES), np.ones(EPISODES, bool)
        while running.any():
            observations, rewards, terminated, truncated, _ = envs.step(predict(observations))
            returns += rewards * running
            running &= ~(terminated | truncated)
        return float(returns.mean())


def train_ours(recipe: str, task: str, seed: int, watch: Stopwatch) -> None:
    import modularl_td3

    def callback(run: Any) -> None:
        if not watch.goes_on(run.step, lambda: run.policy.predict):
            run.stop()

    with TemporaryDirectory() as out:
        settings = {"steps": workload.ENDLESS, "eval_every": 0, "threads": 1, "env": task}
        modularl_td3.train(recipe=recipe, seed=seed, out=out, callback=callback, **settings)


def train_peer(name: str, task: str, seed: int, watch: Stopwatch) -> None:
    """The library's defaults, but for a warm-up and for chunks of updates, which are faster."""
    from stable_baselines3.common.noise import NormalActionNoise

    library, name = name.split(":")
    if library == "sbx":
        from benchmarks.peers.sbx_td3 import configure_jax

        configure_jax(workload.Job("sbx", "usual", "cpu", threads=1))
    env = gym.make(task)
    settings: dict[str, Any] = {"train_freq": workload.CHUNK, "gradient_steps": workload.CHUNK}
    if name == "TD3":
        sigma = np.full(env.action_space.shape, workload.EXPLORATION_NOISE)
        settings["action_noise"] = NormalActionNoise(np.zeros_like(sigma), sigma)
    algorithm = getattr(import_module(library), name)
    model = algorithm("MlpPolicy", env, learning_starts=PEERS_WARMUP_STEPS, seed=seed, **settings)

    def predict(observations: np.ndarray) -> np.ndarray:
        return model.predict(observations, deterministic=True)[0]

    model.learn(workload.ENDLESS, lambda *_: watch.goes_on(model.num_timesteps, lambda: predict))


CONTENDERS = {
    **{name: (train_ours, name) for name in ("td3-cross", "td3-modern", "td3", "td7", "fast-td3")},
    "SBX-TD3": (train_peer, "sbx:TD3"),
    "SBX-SAC": (train_peer, "sbx:SAC"),
    "SB3-TD3": (train_peer, "stable_baselines3:TD3"),
}


def main(contender: str, task: str, seed: int, seconds: float, started: float, out: str) -> None:
    watch, (train, algorithm) = Stopwatch(TASKS[task], started, seconds), CONTENDERS[contender]
    train(algorithm, TASKS[task], seed, watch)
    busy = sum(os.times()[:4]) / (time.time() - started)  # well below 1, it shared its core
    Path(out).write_text(json.dumps({"rows": watch.rows, "share_of_core": busy}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
