"""Environments, policies and checks for every kind of worker."""

import os
import signal
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import Bounded

from modularl_td3.errors import RunError
from modularl_td3.modules.exploration import OUNoise

SPEC = Bounded(-2, 2, (1,))
PATIENCE = 120  # seconds after which a wait counts as a hang


class Probe(gym.Env):
    """Observes [a draw from its seed, its process id, torch's threads]. Files order mishaps."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Box(-2, 2, (1,))

    def __init__(self, folder):
        self.folder = Path(folder)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        if self.told("hang"):
            (self.folder / "hanging").touch()
            time.sleep(10 * PATIENCE)
        if self.told("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.told("raise"):
            raise ZeroDivisionError("the probe broke")
        if self.told("warn"):
            warnings.warn("the probe creaks", stacklevel=1)
        return self.observe(), 0.0, False, False, {}

    def close(self):
        (self.folder / f"closed-{os.getpid()}").touch()

    def told(self, mishap):
        return (self.folder / f"{mishap}-{os.getpid()}").exists()

    def observe(self):
        return np.float32([self.np_random.random(), os.getpid(), torch.get_num_threads()])


def constant_policy(*modules):
    """Its network's action is the bias, at first 0."""
    linear = torch.nn.Linear(3, 1)
    torch.nn.init.zeros_(linear.weight)
    torch.nn.init.zeros_(linear.bias)
    return TensorDictSequential(TensorDictModule(linear, ["observation"], ["action"]), *modules)


def noisy_policy():
    return constant_policy(OUNoise(SPEC))


def worker_ids(batch):
    return batch["observation"][:, 0, 1].int().unique_consecutive().tolist()


def check_two_workers_act(collector):
    """For two workers of two `Probe`s each, with `noisy_policy`. Returns their process ids."""
    batch = collector.collect(12)
    assert batch.shape == (4, 3)
    assert batch["observation"][:, 0, 0].unique().numel() == 4  # env seeds
    assert batch["action"][:, 0].unique().numel() == 4  # torch's streams
    assert batch["observation"][..., 2].unique().tolist() == [1]
    ids = worker_ids(batch)
    assert len({os.getpid(), *ids}) == 3

    for worker in ids:
        os.kill(worker, signal.SIGINT)
    collector.policy[0].module.bias.data.fill_(100)
    following = collector.collect(12)
    assert (following["action"] == 2).all()
    assert torch.equal(following["observation"][:, 0], batch["next", "observation"][:, -1])
    return ids


def check_death_behind_a_hanging_worker(collector, ids, folder):
    before = collector.state_dict()
    (folder / f"hang-{ids[0]}").touch()
    (folder / f"die-{ids[1]}").touch()
    with pytest.raises(RunError, match=r"^worker 1 "):
        collector.collect(12)
    torch.testing.assert_close(collector.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(RunError, match="have ended"):
        collector.collect(12)
    collector.shutdown()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def running_script(folder, text):
    """Run a script as a terminal would: as the leader of its own process group."""
    (folder / "script.py").write_text(text)
    with subprocess.Popen(
        [sys.executable, "-u", "script.py"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as script:
        try:
            yield script
        finally:
            script.kill()


LEARNER = """
import signal
from pathlib import Path
from tests.collectors.worker_checks import Probe, noisy_policy, worker_ids
from {module} import {name}

if __name__ == "__main__":
    signal.signal(signal.SIGINT, lambda *_: None)
    collector = {name}(
        lambda: Probe("."), noisy_policy(), workers=1, frames_per_batch=1, compile=False
    )
    print("started")
    input()
    [worker] = worker_ids(collector.collect())
    print("collected")
    Path(f"hang-{{worker}}").touch()
    collector.collect()
"""


def check_ctrl_c_and_a_killed_learner(kind, folder):
    with running_script(folder, LEARNER.format(module=kind.__module__, name=kind.__name__)) as run:
        lines = iter(run.stdout.readline, "")
        # On torch 2.13, importing TorchRL says that its C++ extension is missing.
        assert "started\n" in lines
        descendants = psutil.Process(run.pid).children(recursive=True)
        os.killpg(run.pid, signal.SIGINT)
        print(file=run.stdin, flush=True)
        assert next(lines) == "collected\n"
        wait_until((folder / "hanging").exists)
        run.kill()
        wait_until(lambda: not any(map(is_alive, descendants)))
