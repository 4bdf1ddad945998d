"""The size of a full replay buffer, and how the cost of sampling grows with it.

Run `python -m benchmarks.replay`. Rows have HalfCheetah's shapes.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import psutil
import torch
import tyro
from rich.console import Console
from rich.table import Table
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer

from modularl_td3.replay.memories import Memories
from modularl_td3.replay.prioritized import PrioritizedSampler
from modularl_td3.replay.schedule import UpdateSchedule

OBSERVATIONS, ACTIONS = 17, 6
FLOAT32_BYTES_PER_ROW = 4 * (2 * OBSERVATIONS + ACTIONS + 1)  # the flags count as overhead
BATCH_SIZE = 256
CHUNK = 1000

Result = tuple[str, str, str, float]  # what was measured, its value, the baseline, their ratio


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


def full_buffer(rows: int, *, prioritised: bool) -> TensorDictReplayBuffer:
    memories = Memories(
        transitions(1)[0, 0],
        capacity=rows,
        batch_size=BATCH_SIZE,
        schedule=UpdateSchedule(1),
        gamma=0.99,
        sampler=PrioritizedSampler(rows, alpha=0.6, beta=0.4) if prioritised else None,
    )
    while len(memories.main) < rows:
        memories.store(transitions(CHUNK))
    if prioritised:
        for index in torch.arange(rows).split(CHUNK):
            memories.main.update_priority(index, torch.randn(len(index)).exp())
    return memories.main


def median_seconds(tasks: list[Callable[[], object]], *, rounds: int, calls: int) -> list[float]:
    """Time the tasks in turns, so that a busy moment of the machine hits them all alike."""
    seconds: list[list[float]] = [[] for _ in tasks]
    for _ in range(1 + rounds):
        for task, record in zip(tasks, seconds, strict=True):
            start = time.perf_counter()
            for _ in range(calls):
                task()
            record.append((time.perf_counter() - start) / calls)
    return [statistics.median(record[1:]) for record in seconds]  # the first round warms up


def size(rows: int) -> Iterator[Result]:
    full_buffer(CHUNK, prioritised=False)  # pages in the code, which is no part of the buffer
    before = psutil.Process().memory_info().rss
    buffer = full_buffer(rows, prioritised=False)
    resident = psutil.Process().memory_info().rss - before
    floats = rows * FLOAT32_BYTES_PER_ROW
    for name, used in [("Tensor bytes", buffer[:].bytes()), ("Resident memory", resident)]:
        yield name, f"{used / 1e6:.1f} MB", f"{floats / 1e6:.1f} MB of float32", used / floats


def sampling(rows: int, rounds: int) -> Iterator[Result]:
    for name, prioritised in [("uniform", False), ("prioritised", True)]:
        buffers = [full_buffer(count, prioritised=prioritised) for count in (rows, rows // 10)]
        tasks = [partial(buffer.sample, BATCH_SIZE) for buffer in buffers]
        large, small = median_seconds(tasks, rounds=rounds, calls=100)
        baseline = f"{small * 1e6:.0f} µs from {rows // 10:,} rows"
        yield f"Sampling {BATCH_SIZE}, {name}", f"{large * 1e6:.0f} µs", baseline, large / small


def main(rows: int = 1_000_000, rounds: int = 15) -> None:
    """Measure a full buffer of `rows` transitions; timings are medians over `rounds`."""
    torch.manual_seed(0)
    table = Table("Measurement", f"{rows:,} rows", "Against", "Ratio")
    for measurement in (size(rows), sampling(rows, rounds)):
        for *cells, ratio in measurement:
            table.add_row(*cells, f"{ratio:.2f}×")
    Console().print(table)


if __name__ == "__main__":
    tyro.cli(main)
