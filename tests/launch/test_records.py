"""Runs that may differ are kept apart, and a run's folder is its own."""

import os
import shlex
import shutil
import threading
from functools import partial

import numpy as np
import pandas as pd
import pytest

import modularl_td3 as td3
from modularl_td3.cli import main
from modularl_td3.reports.run_groups import find_runs, group_runs
from modularl_td3.settings.fingerprints import recorded
from tests.launch.logs import write_log
from tests.recipes.runs import ROOT, TINY_REPLAY, Walk, python

pytestmark = pytest.mark.filterwarnings("ignore:The environment's state cannot be restored")


@pytest.fixture
def train(empty_folder):
    def run(env="Pendulum-v1", out="run", **settings):
        return td3.train(env, out=out, **TINY_REPLAY | {"steps": 40} | settings)

    return run


def market(prices, fee):
    return Walk(length=5)


def watch(run):
    pass


def resetting(every):
    return lambda run: run.step % every or run.learner.reset_optimizers()


class Resetting:
    def __init__(self, every):
        self.every = every

    def __call__(self, run):
        resetting(self.every)(run)


@pytest.mark.parametrize(
    "settings",
    [
        lambda n: {"env": lambda: Walk(length=n + 4)},
        lambda n: {"env": partial(market, np.full(3, n), 1)},
        lambda n: {"env": market, "env_kwargs": {"prices": pd.DataFrame({"close": [1]}), "fee": n}},
        lambda n: {"env": market, "env_kwargs": {"prices": pd.DataFrame({"close": [n]}), "fee": 1}},
        lambda n: {"env": Walk, "env_kwargs": {"length": 5}, "callback": resetting(20 * n)},
        lambda n: {"env": Walk, "env_kwargs": {"length": 5}, "callback": Resetting(20 * n)},
        lambda n: {
            "env_kwargs": {"max_episode_steps": 5},
            "dataset": write_log("log.npz", length=n),
        },
    ],
)
def test_a_report_pools_only_runs_that_agree(settings, train):
    for seed, number in enumerate([1, 1, 2]):
        train(**settings(number), seed=seed, out=f"runs/{seed}")
    groups = group_runs(find_runs(["runs"]))
    assert sorted(len(group.runs) for group in groups) == [1, 2]
    assert len({(group.env, group.label) for group in groups}) == 2


def test_it_pools_others_when_asked(train):
    for seed in 1, 2:
        train(
            Walk, env_kwargs={"length": 5}, callback=resetting(seed), seed=seed, out=f"runs/{seed}"
        )
    assert len(group_runs(find_runs(["runs"], ignore=["callback"]))) == 1


def test_what_cannot_be_read_is_like_nothing_else():
    lock = threading.Lock()
    assert len({recorded(lambda: lock) for _ in range(2)}) == 2


@pytest.mark.parametrize("callback", [watch, resetting(20), Resetting(20)])
def test_a_callback_is_never_forgotten(callback, train):
    for seed, out in enumerate(["whole", "again", "without"]):
        train(
            callback=callback,
            steps=60 if out == "whole" else 40,
            seed=seed,
            out=f"runs/{out}",
            env_kwargs={"max_episode_steps": 5},
        )
    with pytest.raises(td3.InputError, match=r"had the callback .* --no-callback"):
        td3.resume("runs/again", steps=60)
    td3.resume("runs/again", steps=60, callback=callback)
    assert main(["resume", "runs/without", "--steps", "50", "--no-callback"]) == 0
    td3.resume("runs/without", steps=60)
    pooled = [[run.path.name for run in group.runs] for group in group_runs(find_runs(["runs"]))]
    assert sorted(pooled) == [["again", "whole"], ["without"]]


@pytest.mark.parametrize("name", ["env", "callback"])
def test_a_sweep_with_another_lambda_is_another_sweep(name, empty_folder, cut_down):
    def sweep(number, **options):
        own = {"env": lambda: Walk(length=number), "callback": resetting(number)}[name]
        return td3.sweep(**{"env": "Pendulum-v1", name: own}, seeds=[0], steps=40, **options)

    first = sweep(4)
    assert sweep(4) == first != sweep(5)
    with pytest.raises(td3.InputError, match=f"holds a sweep in which {name} was"):
        sweep(5, out=first[0].parent)


def test_a_resume_takes_no_other_plain_argument_beside_an_object(train):
    prices = pd.DataFrame({"close": [1]})
    train(market, env_kwargs={"prices": prices, "fee": 1})
    with pytest.raises(td3.InputError, match="but the run was trained with <fee=1"):
        td3.resume("run", steps=60, env_kwargs={"prices": prices, "fee": 2})


@pytest.mark.parametrize("lost", [["metrics.csv"], [], ["metrics.csv", "policy.td3"]])
def test_a_trained_policy_is_not_replaced_by_a_fresh_one(lost, train):
    path = train(eval_every=40, eval_episodes=1).path
    shutil.rmtree(path / "checkpoints")
    for name in lost:
        (path / name).unlink()
    before = {file: file.read_bytes() for file in path.glob("*.td3")}
    with pytest.raises(td3.InputError, match="holds no checkpoint"):
        td3.resume(path)
    assert {file: file.read_bytes() for file in path.glob("*.td3")} == before


@pytest.mark.parametrize(
    "damage", [lambda data: data[:99], lambda data: data[:-9] + b"x" * 9, None]
)
def test_a_damaged_policy_is_written_again(damage, train):
    file = train().path / "policy.td3"
    whole = file.read_bytes()
    file.write_bytes(damage(whole)) if damage else file.unlink()
    td3.resume("run")
    assert file.read_bytes() == whole


@pytest.mark.parametrize("fate", ["trained again", "moved", "deleted"])
def test_a_run_whose_folder_is_replaced_stops(fate, train):
    files = {}

    def replace(run):
        run.path.rename("moved") if fate == "moved" else shutil.rmtree(run.path)
        if fate != "deleted":
            train(seed=1)
        files.update({file: file.read_bytes() for file in run.path.glob("[!.]*.*")})

    with pytest.raises(td3.RunError, match="moved, deleted or replaced"):
        train(callback=replace, steps=100)
    assert {file: file.read_bytes() for file in files} == files


@pytest.mark.parametrize("out", ["~runs/x", "-dash", "a b/it's"])
def test_any_folder_can_be_resumed_by_the_printed_command(out, train, empty_folder, capsys):
    def wander(run):
        os.chdir(empty_folder.parent if run.step == 20 else empty_folder)
        if run.step == 40:
            run.stop()

    train(out=out, callback=wander, steps=60)
    command = capsys.readouterr().err.partition("Go on with: modularl-td3 ")[2].splitlines()[0]
    assert main([*shlex.split(command), "--no-callback"]) == 0
    assert (empty_folder / out / "metrics.csv").read_text().splitlines()[-1].startswith("60,")


@pytest.mark.processes
@pytest.mark.parametrize(
    "command",
    [
        "report .",
        "eval . --episodes 1",
        "sweep --config settings.toml --seeds 1 --out more",
    ],
)
def test_only_named_modules_are_imported_from_the_working_folder(command, train, empty_folder):
    (empty_folder / "lengths.py").write_text("LENGTH = 5")
    (empty_folder / "mine.py").write_text(
        "from tests.recipes.runs import Walk\n"
        "def plant():\n"
        "    import lengths\n"
        "    return Walk(length=lengths.LENGTH)\n"
    )
    path = train("mine:plant()").path
    (path / "settings.toml").write_text(
        (path / "settings.toml").read_text().replace("seed = 0", "")
    )
    for name in "mine.py", "lengths.py":
        shutil.copy(name, path)
    for name in "bottleneck", "dill", "numexpr", "json":
        (path / f"{name}.py").write_text(f"open({str(path / 'ran')!r}, 'w')")
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    done = python("-m", "modularl_td3", *command.split(), cwd=path, env=variables)
    assert done.returncode == 0, done.stderr
    assert not (path / "ran").exists()
