"""The measurements of `gpu_check`, which starts each as `PROBE DEVICE SIZE END FILE`."""

import json
import math
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from modularl_td3 import Run, train
from modularl_td3.bench.harness import number, peak_memory, synchronize

TASK = "HalfCheetah-v5"
TD3 = {"env": TASK, "backend": "gymnasium", "num_envs": 1, "warmup_steps": 1000}
FAST_TD3 = {"env": TASK, "backend": "batched", "num_envs": 4096, "recipe": "fast-td3"}
SMALL = {"hidden_sizes": (32, 32), "batch_size": 32, "buffer_size": 1000, "warmup_steps": 100}
TINY = {"td3": TD3 | SMALL, "fast_td3": FAST_TD3 | SMALL | {"num_envs": 2}}
FULL = {"td3": TD3, "fast_td3": FAST_TD3}
AGREEING = SMALL | {"env": "Pendulum-v1", "num_envs": 4, "updates_per_step": 0.1, "steps": 208}
AGREEING_CASES = {
    **{f"{name} on Pendulum-v1": {"recipe": name} for name in ("td3", "fast-td3", "td3-cross")},
    "a GRU on Pendulum-v1": {"recurrent": "gru"},
    "td3 on a MuJoCoEnv": {"env": "examples.robot:Reach()"},
}
# A wrong kernel or other noise moves a weight by the learning rate at every update.
MOST_MEAN_DIFFERENCE = 0.02  # as a share of how far the weights moved
SETTLED_UPDATES = 20  # by now every step has been compiled
MOST_TIMED_SECONDS = {"td3": 20, "fast_td3": math.inf}
SHARE_TO_TRAIN = 0.8  # of the time; the rest is for the evaluation

Row = tuple[str, str, str]


class Enough(Exception):
    """Ends a run without its last checkpoint, which for `fast-td3` is hundreds of megabytes."""


def run_of(settings: dict[str, Any], device: str, callback: Any) -> None:
    with TemporaryDirectory() as folder, suppress(Enough):
        quiet = {"eval_every": 0, "checkpoint_every": 0, "seed": 0}
        train(**settings | quiet, device=device, out=Path(folder, "run"), callback=callback)


def agreement(device: str, _size: str, _end: float) -> Iterator[Row]:
    """Whole short runs from one seed: rollout, noise, sampling and updates."""
    for name, own in AGREEING_CASES.items():
        settings = AGREEING | own | {"preset": False, "bf16": False}
        share = compiled_against_eager(settings, device)
        yield (
            f"{name}, weights after {settings['steps']} steps",
            "passed" if share <= MOST_MEAN_DIFFERENCE else "failed",
            f"they differ by {share:.1e} of the way that they moved",
        )


def compiled_against_eager(settings: dict[str, Any], device: str) -> float:
    """Return how far apart the two runs' last weights are, as a share of how far they moved."""
    (first, eager), (_, compiled) = (
        first_and_last_weights(settings | {"compile": compile, "tf32": False}, device)
        for compile in (False, True)
    )
    return ((compiled - eager).abs().mean() / (eager - first).abs().mean()).item()


def first_and_last_weights(settings: dict[str, Any], device: str) -> list[torch.Tensor]:
    weights = []

    def note(run: Run) -> None:
        weights.append(torch.cat([w.detach().flatten() for w in run.learner.loss.parameters()]))

    run_of(settings, device, note)
    return [weights[0], weights[-1]]


def first_steps(device: str, size: str, _end: float) -> Iterator[Row]:
    def stop(run: Run) -> None:
        if run.learner.critic_updates >= SETTLED_UPDATES:
            raise Enough

    for name, settings in (TINY if size == "tiny" else FULL).items():
        start = time.perf_counter()
        run_of(settings, device, stop)
        seconds = time.perf_counter() - start
        yield f"{title(name, settings)}: first updates", f"{seconds:.0f} s", "beside the tests"


def timed(name: str, device: str, size: str, end: float) -> Iterator[Row]:
    """Steps per second count from when all is compiled, with learning and logging."""
    settings = (TINY if size == "tiny" else FULL)[name]
    most_seconds = 2 if size == "tiny" else MOST_TIMED_SECONDS[name]
    stop_at = time.time() + SHARE_TO_TRAIN * (end - time.time())
    marks: list[tuple[float, int]] = []
    runs: list[Run] = []

    def mark(run: Run) -> None:
        synchronize(device)
        marks.append((time.time(), run.step))

    def watch(run: Run) -> None:
        if not marks and run.learner.critic_updates >= SETTLED_UPDATES:
            mark(run)
        elif marks and time.time() >= min(stop_at, marks[0][0] + most_seconds):
            mark(run)
            runs.append(run)
            raise Enough

    run_of(settings | {"steps": 10**10}, device, watch)
    (run,), ((started, first), (ended, last)) = runs, marks
    what = title(name, settings)
    rate = (last - first) / (ended - started)
    yield f"{what}: steps per second", number(rate), f"over {ended - started:.0f} s"
    whose = "the process's" if device == "cpu" else "as PyTorch reserved it, without Warp's"
    yield f"{what}: peak memory", f"{peak_memory(device) / 2**20:,.0f} MiB", whose
    if name == "fast_td3":
        returns = run.evaluate(10)
        details = f"mean of 10 episodes on Gymnasium's env, after {last:,} steps"
        yield f"{what}: return", number(returns.mean().item()), details


def title(name: str, settings: dict[str, Any]) -> str:
    simulator = "Warp" if settings["backend"] == "batched" else "Gymnasium"
    return f"{name.replace('_', '-')}, {settings['num_envs']:,} × {TASK} on {simulator}"


def main(probe: str, device: str, size: str, end: str, figures: str) -> None:
    warnings.filterwarnings("error", ".*(runs eagerly|uncompiled)")
    arguments = (device, size, float(end))
    untimed = {"agreement": agreement, "first_steps": first_steps}
    rows = untimed[probe](*arguments) if probe in untimed else timed(probe, *arguments)
    for row in rows:
        with Path(figures).open("a") as file:
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
