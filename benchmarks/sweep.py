"""Four small runs with two jobs, against the same four one after another.

    python -m benchmarks.sweep

Whole commands are timed, imports included, on a warm compilation cache. It needs two idle cores.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

SEEDS = ["0", "1", "2", "3"]


def seconds_of(commands: list[list[str]]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        for index, command in enumerate(commands):
            out = ["--out", f"{folder}/{index}"]
            subprocess.run([sys.executable, "-m", "modularl_td3", *command, *out], check=True)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to each run.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    run = ["Pendulum-v1", "--threads", "1", "--quiet", *flags]
    ways = {
        "sweep --jobs 2": [["sweep", *run, "--seeds", *SEEDS, "--jobs", "2"]],
        "sweep --jobs 1": [["sweep", *run, "--seeds", *SEEDS, "--jobs", "1"]],
        "four train commands": [["train", *run, "--seed", seed] for seed in SEEDS],
    }
    seconds_of([["train", *run]])  # fills the cache
    times: dict[str, list[float]] = {way: [] for way in ways}
    for _ in range(arguments.rounds):
        for way, commands in ways.items():
            times[way].append(seconds_of(commands))

    together = statistics.median(times["sweep --jobs 2"])
    print("| Four runs | Median seconds | Each round | `--jobs 2` takes |\n|---|---|---|---|")
    for way, seconds in times.items():
        median, each = statistics.median(seconds), ", ".join(f"{s:.1f}" for s in seconds)
        print(f"| {way} | {median:.1f} | {each} | {together / median:.2f} |")


if __name__ == "__main__":
    main()
