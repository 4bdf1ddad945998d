import json
import os
import shlex

import pytest
import torch

from examples.custom_task import Puck
from modularl_td3 import RunError
from modularl_td3.bench import survey as surveying
from modularl_td3.bench import workloads
from modularl_td3.bench.cases import CONTENDERS, Case, Result, Task
from modularl_td3.bench.race import QUICK, Process, race
from modularl_td3.bench.results import advice, train_command
from modularl_td3.bench.survey import obstacle, plan, survey
from modularl_td3.cli import main
from modularl_td3.cli.parser import parse
from modularl_td3.console import console

LOOPS = {"loop", "workers", "collector", "serial", "parallel"}
SIMULATOR = Task("tests.envs.simulators:Mjlab()", action_limit=1.0, drop_time_outs=True)


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(surveying, "cores", lambda: 2)
    monkeypatch.setattr(console, "quiet", False)  # a case silences it


def able(task, num_envs, quick=False):
    found = survey(task)
    cases = [plan(task, found, "collection", name, num_envs, quick) for name in CONTENDERS]
    return {case.contender for case in cases if obstacle(case, found, quick) is None}


@pytest.mark.parametrize(
    ("task", "num_envs", "names"),
    [
        (Task("CartPole-v1"), 2, set(CONTENDERS)),
        (Task("Pendulum-v1"), 10**8, {"batched", "collector"}),
        (Task("gymnasium:make('Pendulum-v1')"), 2, LOOPS | {"sync", "async"}),
        (Task("torchrl.envs:GymEnv('Pendulum-v1')"), 2, LOOPS),
        (Task("gymnasium:make_vec('Pendulum-v1', 2)"), 2, {"batched", "collector"}),
        (Task("gymnasium:make_vec('Pendulum-v1', 2)"), 4, set()),
        (Task("examples.custom_task:Puck()"), 2, {"batched", "collector"}),
        (SIMULATOR, 2, {"batched", "collector"}),
    ],
)
def test_who_can_run_each_kind_of_env(task, num_envs, names):
    assert able(task, num_envs) == names


@pytest.mark.parametrize("stage", ["stepping", "collection"])
@pytest.mark.parametrize("name", ["loop", "serial", "sync"])
def test_a_call_takes_as_many_steps_as_it_counts(stage, name, monkeypatch, no_compiler):
    from gymnasium.envs.classic_control import PendulumEnv

    case, steps, step = Case(Task("Pendulum-v1"), stage, name, 3, "gymnasium"), [], PendulumEnv.step
    monkeypatch.setattr(PendulumEnv, "step", lambda *given: steps.append(1) or step(*given))
    with torch.random.fork_rng():
        workload, _ = workloads._prepared.__wrapped__(case, "fast-td3")
    steps.clear()
    workload.call()
    assert len(steps) == 3 * workload.steps


def test_the_advice_is_a_command_that_train_reads_back():
    task = Task("plant:build(a='b c')", "cuda:0", {"kind": "1", "g": 3.5}, 1.0, True)
    words = shlex.split(train_command(Case(task, "training", "workers", 8, "gymnasium", 2), "dqn"))
    given = {"recipe": "dqn", "num_envs": 8, "backend": "gymnasium", "workers": 2}
    assert parse(words[1:]) == {"command": "train", **vars(task), **given}


def test_the_advice_follows_training_and_never_names_a_peer():
    rates = {("collection", "sync", 1): 99, ("collection", "loop", 2): 9}
    rates |= {("collection", "loop", 4): 8, ("training", "loop", 2): 1, ("training", "loop", 4): 2}
    results = {Case(Task("A-v0"), *case): Result([rate], 0) for case, rate in rates.items()}
    assert advice(results, "td3").endswith("--num-envs 4")
    assert advice(dict(list(results.items())[:3]), "td3").endswith("--num-envs 2")


@pytest.mark.parametrize(
    "flags", [["--num-envs", "0"], ["--measure", "x"], ["A-v0", "--env", "B-v0"], ["--env", ""]]
)
def test_bad_flags_are_refused(flags):
    assert main(["bench", *flags]) == 2


@pytest.mark.processes
def test_a_case_that_fails_or_dies_is_named():
    broken = Case(Task("Pendulum-v1"), "stepping", "native", 2)
    assert "it failed with" in race([broken], "td3", QUICK)[broken]
    with Process(60) as process, pytest.raises(RunError, match="died"):
        process.call(os._exit, 1)


class Greedy(Puck):
    def initial_state(self, random):
        if self.batch_size[0] > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().initial_state(random)


@pytest.mark.processes
def test_a_size_that_runs_out_of_memory_leaves_the_other_results(tmp_path):
    flags = ["--num-envs", "2", "3", "--measure", "stepping", "--contenders", "batched", "--quick"]
    assert main(["bench", f"{__name__}:Greedy()", *flags, "--out", str(tmp_path)]) == 0
    small, large = json.loads((tmp_path / "vector_envs.json").read_text())["cases"]
    assert min(small["steps_per_second"]) > 0
    assert "out of memory" in large["skipped"]


@pytest.mark.processes
def test_the_command_reports_draws_and_advises(tmp_path, capsys):
    flags = ["--num-envs", "1", "2", "--measure", "stepping", "--quick", "--out", str(tmp_path)]
    assert main(["bench", "Pendulum-v1", *flags, "--contenders", "loop", "sync", "native"]) == 0
    printed = capsys.readouterr().out
    assert "Gymnasium native (stepping of 1; 2): the env has no vector entry point." in printed
    assert printed.splitlines()[-1].strip().startswith("modularl-td3 train Pendulum-v1")
    cases = json.loads((tmp_path / "vector_envs.json").read_text())["cases"]
    assert [len(case["steps_per_second"]) for case in cases if "skipped" not in case] == [3] * 4
    assert (tmp_path / "vector_envs.png").read_bytes().startswith(b"\x89PNG")
    assert main(["bench", "Pendulm-v1", *flags]) == 2
    assert "Did you mean 'Pendulum-v1'" in capsys.readouterr().err
