"""The time of `modularl-td3 report` on 200 runs, against another checkout.

Run `python -m benchmarks.report --against FOLDER`. The runs are made up: ten learning rates, four
tasks and five seeds, each with the 1,000 rows of metrics that 1,000,000 steps leave.
"""

import subprocess
import sys
import time
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import tomli_w
import tyro

from benchmarks import RESULTS
from modularl_td3.bench.harness import Report, interleave, ratio, spread

TASKS = ("Ant-v5", "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
STEPS = np.arange(1, 1001) * 1000
MEASURED = ("steps_per_second", "loss_qvalue", "loss_actor", "q_value", "target_value")
MEASURED += ("saturated_actions", "info/x_position", "info/x_velocity", "info/reward_ctrl")


def write_runs(folder: Path) -> None:
    random = np.random.default_rng(0)
    for env, rate, seed in product(TASKS, range(1, 11), range(5)):
        run = folder / f"{env}-{rate}-{seed}"
        run.mkdir(parents=True)
        settings = {"env": env, "recipe": "td3", "steps": 10**6, "lr": rate / 1e4, "seed": seed}
        (run / "settings.toml").write_text(tomli_w.dumps(settings))
        returns = random.normal(5, 2, len(STEPS)).cumsum()
        columns = {
            "step": STEPS,
            "seconds": STEPS / 300,
            "updates": STEPS,
            "episodes": STEPS // 1000,
        }
        columns |= {
            "episode_return": returns,
            "eval_return": np.where(STEPS % 5000, np.nan, returns),
        }
        columns |= {name: random.normal(size=len(STEPS)) for name in MEASURED}
        pd.DataFrame(columns).to_csv(run / "metrics.csv", index=False)


def wall_seconds(checkout: Path, folder: Path) -> float:
    """`python -m` imports the package from its working folder."""
    command = [sys.executable, "-m", "modularl_td3", "report", folder, "--out", folder / "a.png"]
    start = time.perf_counter()
    subprocess.run(command, cwd=checkout, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main(against: Path, rounds: int = 3, out: Path = RESULTS) -> None:
    """Time the whole command, with its table and plot, here and in the checkout at `against`."""
    checkouts = {"this": Path(__file__).parents[1], "other": against}
    with TemporaryDirectory() as folder:
        write_runs(Path(folder))
        timers = {side: partial(wall_seconds, one, Path(folder)) for side, one in checkouts.items()}
        seconds = interleave(timers, rounds=rounds)
    here, there = seconds["this"], seconds["other"]
    report = Report("report", out)
    row = [spread(here), spread(there), f"{ratio(there, here):.1f}×"]
    report.table(["Seconds here", "In the other checkout", "Our speed"], [row])
    report.finish(seconds=seconds)


if __name__ == "__main__":
    tyro.cli(main)
