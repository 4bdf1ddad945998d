"""The time of whole runs, against another checkout.

Run `python -m benchmarks.two_checkouts --against FOLDER`. The two take turns, each in its process.
"""

import json
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import tyro

from benchmarks import RESULTS
from examples import cameras
from modularl_td3.bench.harness import Report, interleave, ratio, spread

# Checks and bookkeeping weigh most in small runs.
SMALL = {"steps": 4000, "warmup_steps": 1000, "hidden_sizes": [64, 64], "threads": 1}
SMALL |= {"preset": False, "eval_every": 4000, "eval_episodes": 2}
RUNS = {
    "small-pendulum": SMALL | {"env": "Pendulum-v1"},
    "small-gymnasium": SMALL | {"env": "Pendulum-v1", "backend": "gymnasium"},
    "small-hopper": SMALL | {"env": "Hopper-v5"},
    "walker": {"env": "Walker2d-v5", "recipe": "td3-modern", "steps": 20_000, "eval_every": 0},
    "camera": cameras.SETTINGS | {"env": "examples.cameras:filmed_pendulum()"},
}
# `python -c` imports the package from its working folder.
RUNNER = """
import json, sys, tempfile, time
from modularl_td3 import train

for line in sys.stdin:
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        train(out=out, **json.loads(line))
        print(time.perf_counter() - start, flush=True)
"""


def wall_seconds(runner: subprocess.Popen, settings: dict) -> float:
    print(json.dumps(settings), file=runner.stdin, flush=True)
    return float(runner.stdout.readline())


def main(
    against: Path, runs: tuple[str, ...] = tuple(RUNS), rounds: int = 9, out: Path = RESULTS
) -> None:
    """Time each run in this checkout and in the one at `against`; medians over `rounds`."""
    folders = {"this": Path(__file__).parents[1], "other": against}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        runners = {
            side: stack.enter_context(
                subprocess.Popen([sys.executable, "-c", RUNNER], cwd=folder, **pipes)
            )
            for side, folder in folders.items()
        }
        seconds = {
            name: interleave(
                {side: partial(wall_seconds, one, RUNS[name]) for side, one in runners.items()},
                rounds=rounds,
            )
            for name in runs
        }
    report = Report("two_checkouts", out)
    rows = [
        [name, spread(s["this"]), spread(s["other"]), f"{ratio(s['this'], s['other']):.3f}"]
        for name, s in seconds.items()
    ]
    report.table(["Run", "Seconds here", "In the other checkout", "Ratio"], rows)
    report.finish(seconds=seconds)


if __name__ == "__main__":
    tyro.cli(main)
