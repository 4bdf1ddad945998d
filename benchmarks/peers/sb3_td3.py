"""Stable-Baselines3's TD3, with PyTorch's fused Adam.

As a program, it does a whole default run: its arguments are a job, the steps and a folder.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3 import TD3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise

from benchmarks.peers import workload
from benchmarks.peers.workload import CHUNK, DEFAULT_RUN, Job, OnChunk


class AfterChunk(BaseCallback):
    """A rollout starts when the updates for the one before it are done."""

    def __init__(self, call: Callable[[], None]) -> None:
        super().__init__()
        self._call = call

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps > workload.WARMUP_STEPS:
            self._call()

    def _on_step(self) -> bool:
        return True


def build(
    algorithm: type,
    job: Job,
    *,
    lr: float = workload.LR,
    gamma: float = workload.GAMMA,
    **policy_settings: Any,
) -> Any:
    """Build Stable-Baselines3's TD3, or SBX's, which takes the same arguments."""
    noise = np.full(job.size.actions, workload.EXPLORATION_NOISE)
    return algorithm(
        "MlpPolicy",
        job.size.env,
        learning_rate=lr,
        buffer_size=workload.BUFFER_SIZE,
        learning_starts=workload.WARMUP_STEPS,
        batch_size=job.size.batch_size,
        tau=workload.TAU,
        gamma=gamma,
        train_freq=CHUNK,
        gradient_steps=CHUNK,
        policy_delay=workload.POLICY_DELAY,
        action_noise=NormalActionNoise(np.zeros_like(noise), noise),
        policy_kwargs={"net_arch": list(job.size.hidden_sizes), **policy_settings},
        seed=0,
        device=job.device,
    )


def default_run(make: Callable[..., Any], job: Job, steps: int, out: Path) -> None:
    """Train, evaluate and save as `modularl-td3 train Pendulum-v1` does."""
    model = make(job, lr=DEFAULT_RUN["lr"], gamma=DEFAULT_RUN["gamma"])
    episodes = DEFAULT_RUN["eval_episodes"]
    envs = make_vec_env(job.size.env, episodes, seed=1)
    rows = ["step,eval_return\n"]
    while (left := steps - model.num_timesteps) > 0:
        spell = min(left, DEFAULT_RUN["eval_every"])
        model.learn(spell, log_interval=None, reset_num_timesteps=False)
        rows.append(f"{model.num_timesteps},{evaluate_policy(model, envs, episodes)[0]}\n")
    (out / "metrics.csv").write_text("".join(rows))
    model.save(out / "model.zip")


def make(job: Job, **settings: float) -> Any:
    torch.set_flush_denormal(True)
    return build(TD3, job, optimizer_kwargs={"fused": True}, **settings)


def train(job: Job, on_chunk: OnChunk) -> None:
    model = make(job)
    learn = partial(model.train, CHUNK, job.size.batch_size)
    model.learn(workload.ENDLESS, AfterChunk(partial(on_chunk, learn)), log_interval=None)


if __name__ == "__main__":
    default_run(make, Job.from_json(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
