"""Stable-Baselines3's TD3, with PyTorch's fused Adam."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3 import TD3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import NormalActionNoise

from benchmarks.peers import workload
from benchmarks.peers.workload import CHUNK, Job, OnChunk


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


def build(algorithm: type, job: Job, **policy_settings: Any) -> Any:
    """Build Stable-Baselines3's TD3, or SBX's, which takes the same arguments."""
    noise = np.full(job.size.actions, workload.EXPLORATION_NOISE)
    return algorithm(
        "MlpPolicy",
        job.size.env,
        learning_rate=workload.LR,
        buffer_size=workload.BUFFER_SIZE,
        learning_starts=workload.WARMUP_STEPS,
        batch_size=job.size.batch_size,
        tau=workload.TAU,
        gamma=workload.GAMMA,
        train_freq=CHUNK,
        gradient_steps=CHUNK,
        policy_delay=workload.POLICY_DELAY,
        action_noise=NormalActionNoise(np.zeros_like(noise), noise),
        policy_kwargs={"net_arch": list(job.size.hidden_sizes), **policy_settings},
        seed=0,
        device=job.device,
    )


def train(job: Job, on_chunk: OnChunk) -> None:
    torch.set_flush_denormal(True)
    model = build(TD3, job, optimizer_kwargs={"fused": True})
    learn = partial(model.train, CHUNK, job.size.batch_size)
    model.learn(workload.ENDLESS, AfterChunk(partial(on_chunk, learn)), log_interval=None)
