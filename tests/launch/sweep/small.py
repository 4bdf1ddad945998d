"""Sweeps small enough for a test. This module imports quickly, as every run's process loads it."""

import os
import signal
import time
from pathlib import Path

SMALL = {
    **{"preset": False, "compile": False, "hidden_sizes": (8,), "batch_size": 8},
    **{"frames_per_batch": 20, "log_every": 20, "eval_every": 0, "buffer_size": 100},
    **{"warmup_steps": 20, "updates_per_step": 0.15, "steps": 60},
}


def note_step(run):
    with (run.path / "steps.txt").open("a") as file:
        print(run.step, file=file)


def noted_steps(path):
    file = Path(path, "steps.txt")
    return list(map(int, file.read_text().split())) if file.exists() else []


def dawdle(run):
    note_step(run)
    time.sleep(0.5)


def press_ctrl_c(sweep_process, run):
    if run.step == 40:
        os.kill(sweep_process, signal.SIGINT)
    dawdle(run)
