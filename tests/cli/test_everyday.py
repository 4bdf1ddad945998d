"""Evaluating elsewhere, quiet runs, closed pipes and users' text."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from modularl_td3 import train
from modularl_td3.storage.metrics_file import read_metrics
from tests.recipes.runs import ROOT, TINY_REPLAY

TRAIN = "train Pendulum-v1 --steps 100 --hidden-sizes 8 --no-compile --eval-every 0"


class Paid(gym.Env):
    """Two steps an episode, each for the same pay."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, pay=1.0, bonus=0.0):
        self.reward = pay + bonus

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        info = {"is_success": self.reward > 10, "height": 7.0}
        return np.zeros(1, np.float32), self.reward, self.count == 2, False, info


PAID = "tests.cli.test_everyday:Paid()"


def test_eval_takes_other_arguments_or_another_env(command):
    train(PAID, env_kwargs={"pay": 2, "bonus": 3}, steps=40, out="run", **TINY_REPLAY)

    def scores(flags=""):
        found = json.loads(command(f"eval run --episodes 2 --json {flags}").out)
        return found["mean_return"], found["success_rate"]

    assert scores() == (2 * (2 + 3), 0)
    assert scores("--env-kwargs pay=20") == (2 * (20 + 3), 1)
    assert scores(f"--env {PAID} --num-envs 2") == (2 * 1, 0)
    assert scores(f"--env {PAID} --env-kwargs bonus=4") == (2 * (1 + 4), 0)
    assert command("eval run --env-kwargs pay=20").out.endswith(", success rate 100%\n")
    assert "Give one with --env" in command("eval run/policy.td3", exits=2).err
    assert command(f"eval run/policy.td3 --env {PAID}").out.startswith("Mean return 2 over 10")
    assert "Drop --best" in command("export run/policy.td3 x.pt2 --best", exits=2).err
    assert "observation" in command("eval run --env Pendulum-v1", exits=2).err


def test_the_success_rate_and_info_are_shown_and_reported(command):
    flags = "--steps 50 --hidden-sizes 8 --no-compile --env-kwargs pay=20 --out run"
    *_, last, info, _ = command(f"train {PAID} {flags}").err.splitlines()
    assert "success 100%" in last and info == "info: is_success 1  height 7"
    assert "Best run, with 1: run" in command("report run --metric eval_success_rate").out
    command("report run --out all.svg")
    assert all(name in Path("all.svg").read_text() for name in ("eval_success_rate", "info/height"))


@pytest.mark.filterwarnings("always")
def test_quiet_prints_nothing_but_warnings(command):
    out, err = command(f"{TRAIN} --warmup-steps 500 --quiet --out run")
    assert (out, err.count("\n")) == ("", 1) and err.startswith("Warning: Nothing will be learned")
    assert command("resume run --steps 520 --quiet") == ("", "")
    assert "520" in command("resume run").err


def test_a_folders_name_is_printed_as_typed(command):
    assert command(f"{TRAIN} --out a:fire:b[red]").err.endswith(" are in a:fire:b[red]\n")


def run_into_a_closed_pipe(line, **variables):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
        arguments = [sys.executable, "-m", "modularl_td3", *line.split()]
        return subprocess.run(arguments, stdout=pipe, stderr=pipe, env=environment).returncode


def test_a_closed_pipe_loses_nothing(command):
    assert run_into_a_closed_pipe(f"{TRAIN} --steps 200 --out run") == 0
    assert read_metrics("run/metrics.csv")["step"][-1] == 200
    report = "report run --table table.md --labels τ --metric episode_return"
    assert run_into_a_closed_pipe(report, PYTHONIOENCODING="ascii") == 0
    assert Path("report.png").exists() and "| τ |" in Path("table.md").read_text("utf-8")
    assert run_into_a_closed_pipe("train --help") == 0
    assert run_into_a_closed_pipe("eval nowhere") == 2
