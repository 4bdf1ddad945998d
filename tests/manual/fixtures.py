"""Cuts the manual's runs down to a few updates in this process, once their settings have passed."""

import sys
from dataclasses import replace

import gymnasium as gym
import pytest

from modularl_td3.capture.captured import Captured
from modularl_td3.datasets import estimation
from modularl_td3.launch import runs
from modularl_td3.launch.resolve import applied
from modularl_td3.launch.sweep import api, job
from modularl_td3.training import evaluation, run

STEPS = 40
AT_MOST = {
    "steps": STEPS,
    "warmup_steps": 20,
    "buffer_size": 1000,
    "batch_size": 16,
    "num_envs": 2,
    "workers": 0,
    "updates_per_step": 0.1,
}
OFFLINE_UPDATES = 4
MOST_EPISODES = 2


class InThisProcess:
    """Stands in for a sweep's processes, and for each one's line to the sweep."""

    attempts = 1

    def __init__(self):
        self.ended = []

    def start(self, one):
        self.ended.append((one.name, job.work(one, self)))

    def events(self, seconds):
        while self.ended:
            yield self.ended.pop()

    def send(self, event):
        assert not isinstance(event, job.Warned), event.text

    def should_stop(self):
        return False

    def close(self):
        pass


def _small(recipe):
    values = applied(recipe)
    most = AT_MOST | ({"steps": OFFLINE_UPDATES} if values.get("offline") else {})
    small = {name: min(values[name], limit) for name, limit in most.items() if name in values}
    every = small["steps"] // 2
    small |= {"log_every": every, "eval_every": 0 if recipe.eval_every == 0 else 2 * every}
    if recipe.env is None:
        del small["eval_every"]
    return replace(recipe, **small, frames_per_batch=every, compile=False, ray_address=None)


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """The reader's folder. The modules that a page saves there, and their tasks, end with it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    tasks = set(gym.registry)
    yield tmp_path
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)
    for name in set(gym.registry) - tasks:
        if getattr(gym.registry[name].entry_point, "__module__", "builtins") not in sys.modules:
            del gym.registry[name]


@pytest.fixture
def cut_down(monkeypatch):
    start, resume, score, capture = runs.start, runs.resume, evaluation.score, Captured.__init__

    def short_resume(path, *, steps=None, **options):
        return resume(path, steps=steps and 2 * STEPS, **options)

    def short_score(*arguments, episodes, **options):
        return score(*arguments, episodes=min(episodes, MOST_EPISODES), **options)

    def eager(self, step, **options):
        capture(self, step, **options | {"enabled": False})

    monkeypatch.setattr(runs, "start", lambda recipe, *rest: start(_small(recipe), *rest))
    monkeypatch.setattr(runs, "resume", short_resume)
    monkeypatch.setattr(api, "_executor", lambda *_: (InThisProcess(), 1))
    monkeypatch.setattr(Captured, "__init__", eager)
    for name in "FEWEST_UPDATES", "UPDATES_FOR_A_STEP":
        monkeypatch.setattr(estimation, name, 1)
    for module in evaluation, run:
        monkeypatch.setattr(module, "score", short_score)
