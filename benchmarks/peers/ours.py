"""This package's TD3, through `train()` with its usual logging."""

from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import modularl_td3
from benchmarks.peers import workload
from benchmarks.peers.workload import CHUNK, Job, OnChunk


def train(job: Job, on_chunk: OnChunk) -> None:
    def callback(run: Any) -> None:
        if run.step > workload.WARMUP_STEPS:
            on_chunk(partial(run.learner.learn, run.replay_buffer, CHUNK))

    with TemporaryDirectory() as out:
        modularl_td3.train(
            job.size.env,
            steps=workload.ENDLESS,
            device=job.device,
            out=out,
            callback=callback,
            preset=False,
            backend="gymnasium",
            compile=job.contender.compiles,
            threads=job.threads,
            hidden_sizes=job.size.hidden_sizes,
            batch_size=job.size.batch_size,
            buffer_size=workload.BUFFER_SIZE,
            lr=workload.LR,
            gamma=workload.GAMMA,
            tau=workload.TAU,
            policy_delay=workload.POLICY_DELAY,
            updates_per_step=1,
            warmup_steps=workload.WARMUP_STEPS,
            frames_per_batch=CHUNK,
            eval_every=0,
            checkpoint_every=0,
        )
