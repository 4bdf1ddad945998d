"""SBX's TD3, which does a chunk's updates in one jitted call.

As it ships, its actor loss takes the minimum of both critics, and its targets move on every update.
As a program, it takes the arguments of `sb3_td3`.
"""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import jax
import torch
from sbx import TD3

from benchmarks.peers import workload
from benchmarks.peers.sb3_td3 import AfterChunk, build, default_run
from benchmarks.peers.workload import CHUNK, Job, OnChunk


def configure_jax(job: Job) -> None:
    os.environ["PJRT_NPROC"] = str(job.threads)  # the size of XLA's thread pools
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the others need the GPU too
    jax.config.update("jax_platforms", torch.device(job.device).type)
    jax.config.update("jax_default_matmul_precision", "float32")  # a GPU's default is TF32
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # every result is read at once
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # keep the small ones too


def make(job: Job, **settings: float) -> Any:
    configure_jax(job)
    torch.set_num_threads(1)  # PyTorch only copies batches here; its threads would hinder XLA's
    return build(TD3, job, **settings)


def train(job: Job, on_chunk: OnChunk) -> None:
    model = make(job)

    def learn() -> None:
        model.train(CHUNK, job.size.batch_size)
        jax.block_until_ready(model.policy.qf_state.params)

    model.learn(workload.ENDLESS, AfterChunk(partial(on_chunk, learn)), log_interval=None)


if __name__ == "__main__":
    default_run(make, Job.from_json(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
