"""The CPU time of small runs, where checks and bookkeeping weigh most, against another checkout.

Run `python -m benchmarks.small_runs --against FOLDER`. The two take turns, each in its own process.
"""

import json
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import tyro

from benchmarks import RESULTS
from modularl_td3.bench.harness import Report, interleave, ratio, spread

SMALL = {"steps": 4000, "warmup_steps": 1000, "hidden_sizes": [64, 64], "threads": 1}
SMALL |= {"preset": False, "eval_every": 4000, "eval_episodes": 2}
RUNS = {
    "Pendulum, batched": {"env": "Pendulum-v1"},
    "Pendulum, Gymnasium's": {"env": "Pendulum-v1", "backend": "gymnasium"},
    "Hopper, with 6 numbers in its info": {"env": "Hopper-v5"},
}
# `python -c` imports the package from its working folder.
RUNNER = """
import json, sys, tempfile, time
from modularl_td3 import train

for line in sys.stdin:
    with tempfile.TemporaryDirectory() as out:
        start = time.process_time()
        train(out=out, **json.loads(line))
        print(time.process_time() - start, flush=True)
"""


def cpu_seconds(runner: subprocess.Popen, settings: dict) -> float:
    print(json.dumps(SMALL | settings), file=runner.stdin, flush=True)
    return float(runner.stdout.readline())


def main(against: Path, rounds: int = 9, out: Path = RESULTS) -> None:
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
                {side: partial(cpu_seconds, runner, settings) for side, runner in runners.items()},
                rounds=rounds,
            )
            for name, settings in RUNS.items()
        }
    report = Report("small_runs", out)
    rows = [
        [name, spread(s["this"]), spread(s["other"]), f"{ratio(s['this'], s['other']):.3f}"]
        for name, s in seconds.items()
    ]
    report.table(["Run", "CPU seconds here", "In the other checkout", "Ratio"], rows)
    report.finish(seconds=seconds)


if __name__ == "__main__":
    tyro.cli(main)
