"""The size of a full replay buffer, and what sampling from it and its priorities cost.

Run `python -m benchmarks.replay`. Rows have HalfCheetah's shapes.
"""

from functools import partial
from pathlib import Path

import torch
import tyro
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer

from benchmarks import RESULTS
from modularl_td3.bench.harness import (
    Report,
    interleave,
    ratio,
    resident_memory,
    seconds_per_call,
    spread,
)
from modularl_td3.learners.td3 import TD3Learner
from modularl_td3.modules.architecture import Architecture, Entry
from modularl_td3.modules.networks import make_actor, make_critic
from modularl_td3.objectives.td3 import TD3Loss
from modularl_td3.replay.pipeline import Replay
from modularl_td3.settings.replay import ReplaySettings

OBSERVATIONS, ACTIONS = 17, 6
FLOAT32_BYTES_PER_ROW = 4 * (2 * OBSERVATIONS + ACTIONS + 1)  # the flags count as overhead
BATCH_SIZE = 256
CHUNK = 1000
UPDATES = 50
KINDS = ("uniform", "prioritised")
ARCHITECTURE = Architecture(
    observations=(Entry("observation", (OBSERVATIONS,)),),
    action_shape=(ACTIONS,),
    action_low=(-1.0,) * ACTIONS,
    action_high=(1.0,) * ACTIONS,
    hidden_sizes=(256, 256),
)


def transitions(count: int) -> TensorDict:
    flag = torch.zeros(1, count, 1, dtype=torch.bool)
    after = {
        "observation": torch.randn(1, count, OBSERVATIONS),
        "reward": torch.randn(1, count, 1),
        "terminated": flag,
        "done": flag,
    }
    return TensorDict(
        observation=torch.randn(1, count, OBSERVATIONS),
        action=2 * torch.rand(1, count, ACTIONS) - 1,
        next=after,
        batch_size=[1, count],
    )


def full_buffer(rows: int, kind: str) -> TensorDictReplayBuffer:
    prioritised = kind == "prioritised"
    settings = ReplaySettings(
        replay="prioritized" if prioritised else "uniform", priority_alpha=0.6
    )
    replay = Replay(settings, transitions(1)[0, 0], capacity=rows, batch_size=BATCH_SIZE)
    while len(replay.main) < rows:
        replay.store(transitions(CHUNK))
    if prioritised:
        for index in torch.arange(rows).split(CHUNK):
            replay.main.update_priority(index, torch.randn(len(index)).exp())
    return replay.main


def measure_size(report: Report, rows: int) -> dict[str, int]:
    full_buffer(CHUNK, "uniform")  # pages in the code, which is no part of the buffer
    before = resident_memory()
    buffer = full_buffer(rows, "uniform")
    used = {"Resident memory": resident_memory() - before, "Tensor bytes": buffer[:].bytes()}
    floats = rows * FLOAT32_BYTES_PER_ROW
    for name, size in used.items():
        report.result(f"{name}, against the float32 values", size / floats)
    used["Float32 values"] = floats
    report.table(
        [f"{rows:,} rows", "MB"], [[name, f"{size / 1e6:.1f}"] for name, size in used.items()]
    )
    return used


def measure_sampling(report: Report, rows: int, rounds: int) -> dict[str, list[float]]:
    seconds = {}
    for kind in KINDS:
        tasks = {}
        for count in (rows, rows // 10):
            sample = partial(full_buffer(count, kind).sample, BATCH_SIZE)
            tasks[f"{kind}, {count:,} rows"] = partial(seconds_per_call, sample, seconds=0.05)
        pair = interleave(tasks, rounds=rounds)
        name = f"Sampling from {rows:,} rows against {rows // 10:,}, {kind}"
        report.result(name, ratio(*pair.values()))
        seconds |= pair
    cells = [[name, spread(samples, scale=1e6)] for name, samples in seconds.items()]
    report.table([f"Sampling {BATCH_SIZE}", "µs"], cells)
    return seconds


def measure_updates(report: Report, rows: int, rounds: int) -> dict[str, list[float]]:
    tasks = {}
    for kind in KINDS:
        critics = [make_critic(ARCHITECTURE) for _ in range(2)]
        loss = TD3Loss(make_actor(ARCHITECTURE), critics, bounds=(-1, 1))
        learner = TD3Learner(loss, batch_size=BATCH_SIZE)
        learn = partial(learner.learn, full_buffer(rows, kind), UPDATES)
        tasks[kind] = partial(seconds_per_call, learn, seconds=0.3)
    calls = interleave(tasks, rounds=rounds)
    seconds = {kind: [call / UPDATES for call in calls[kind]] for kind in KINDS}
    cells = [[kind, spread(seconds[kind], scale=1e3)] for kind in KINDS]
    report.table([f"Update at 256×256, threads: {torch.get_num_threads()}", "ms"], cells)
    slowdown = ratio(seconds["prioritised"], seconds["uniform"])
    report.result("A prioritised update, against a uniform one", slowdown)
    return seconds


def main(rows: int = 1_000_000, rounds: int = 15, out: Path = RESULTS) -> None:
    """Measure a full buffer of `rows` transitions; timings are medians over `rounds`."""
    torch.manual_seed(0)
    report = Report("replay", out)
    report.finish(
        bytes=measure_size(report, rows),
        seconds_per_sample=measure_sampling(report, rows, rounds),
        seconds_per_update=measure_updates(report, rows, rounds),
    )


if __name__ == "__main__":
    tyro.cli(main)
