"""Learning on a plant: late steps, the handover from a controller, and the time of `predict`.

Run `python -m benchmarks.plant`. It takes four minutes, and needs the export extra.
"""

import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium as gym
import numpy as np
import onnxruntime
import tyro

import modularl_td3 as td3
from benchmarks import RESULTS
from examples import brake
from modularl_td3.bench.harness import Report, interleave, seconds_per_call
from modularl_td3.policies.export import export

WARMUP_STEPS, AFTER_STEPS = 2000, 4000


class Paced(gym.Wrapper):
    """Samples on a clock of its own, and counts each tick that passes without a new action."""

    def __init__(self, env: gym.Env, missed: list[int]) -> None:
        super().__init__(env)
        self.missed, self.tick = missed, None

    def step(self, action: np.ndarray) -> tuple:
        tick = int(time.monotonic() / brake.PERIOD) + 1
        self.missed.append(tick - (self.tick or tick - 1) - 1)
        self.tick = tick
        time.sleep(max(0, tick * brake.PERIOD - time.monotonic()))
        return super().step(action)


def in_real_time(report: Report, folder: Path) -> None:
    missed: list[int] = []
    settings = {"recipe": "td3-modern", "warmup_steps": 1000, "steps": 6000, "realtime": True}
    run = td3.train(
        lambda: Paced(gym.make("Pendulum-v1"), missed), **settings, out=folder / "paced"
    )
    ratio = min(row["update_ratio"] for row in run.metrics[1:])
    report.text(
        f"At 50 Hz, the plant saw {np.count_nonzero(missed)} late steps of {len(missed):,}. "
        f"The run reported {sum(row['late_steps'] for row in run.metrics):.0f}. After the "
        f"warm-up, the lowest update ratio was {ratio:.2f}."
    )


def handover(report: Report, folder: Path) -> None:
    rows, plant = [], partial(brake.Brake, brake.serve(period=0))
    settings = {"warmup_steps": WARMUP_STEPS, "steps": WARMUP_STEPS + AFTER_STEPS, "eval_every": 0}
    for seed in range(3):
        options = {"recipe": "td3-modern", "seed": seed, "out": folder / str(seed), **settings}
        run = td3.train(plant, controller=brake.controller, **options)
        rows.append([seed, *(f"{row['episode_return']:.1f}" for row in run.metrics)])
    report.text(f"Training returns on the test stand. The policy takes over at {WARMUP_STEPS:,}.")
    report.table(["Seed", *(f"{row['step']:,}" for row in run.metrics)], rows)


def latency(report: Report, folder: Path) -> None:
    for recipe in "td3", "td3-modern":
        settings = {"recipe": recipe, "steps": 300, "warmup_steps": 250, "eval_every": 0}
        run = td3.train("HalfCheetah-v5", **settings, out=folder / recipe)
        export(run.path, file := run.path / "policy.onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session, seen = onnxruntime.InferenceSession(file, options), np.ones(17, np.float32)
        calls = {
            "predict": partial(td3.load_policy(run.path).predict, seen),
            "onnx": partial(session.run, None, {"observation": seen[None]}),
        }
        calls["predict"]()
        timers = {k: partial(seconds_per_call, call, seconds=0.05) for k, call in calls.items()}
        ours, theirs = map(np.array, interleave(timers, rounds=21).values())
        report.text(
            f"{recipe}: predict takes {1e6 * np.median(ours):.1f} µs and ONNX Runtime "
            f"{1e6 * np.median(theirs):.1f} µs, a ratio of {np.median(ours / theirs):.2f}."
        )


def main(
    parts: tuple[str, ...] = ("in_real_time", "handover", "latency"), out: Path = RESULTS
) -> None:
    """Measure each of `parts`, and write the report to `out`."""
    report = Report("plant", out, packages=["onnxruntime"])
    with TemporaryDirectory() as folder:
        for part in in_real_time, handover, latency:
            if part.__name__ in parts:
                part(report, Path(folder))
    report.finish()


if __name__ == "__main__":
    tyro.cli(main)
