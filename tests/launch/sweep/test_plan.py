import threading
from datetime import date
from functools import partial

import numpy as np
import pytest

from modularl_td3.cli import main
from modularl_td3.cli.parser import parse
from modularl_td3.errors import InputError
from modularl_td3.launch.resolve import resolve
from modularl_td3.launch.sweep import cores
from modularl_td3.launch.sweep.api import sweep
from modularl_td3.launch.sweep.folder import sweep_folder
from modularl_td3.launch.sweep.plan import plan

TASK = {"env": "Pendulum-v1"}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names(grid, seeds=(0,), **given):
    return [run.name for run in plan({}, TASK | given, seeds, grid)]


def test_each_run_has_the_settings_of_the_single_run():
    grid = {"lr": [1e-3, 0.01], "env_kwargs.g": [8]}
    given = TASK | {"actor_lr": 0.5, "env_kwargs": {"max_episode_steps": 9}}
    runs = plan({"gamma": 0.5, "lr": 7, "seed": 9}, given, np.arange(3, 5), grid)
    assert [run.name for run in runs] == [
        f"env_kwargs.g=8,lr={lr}/seed={seed}" for seed in (3, 4) for lr in (0.001, 0.01)
    ]
    single = {"lr": 0.01, "seed": 4, "gamma": 0.5, "env_kwargs": {"max_episode_steps": 9, "g": 8}}
    assert runs[-1].recipe == resolve(given | single)


def test_names_do_not_depend_on_spelling_and_are_safe_as_folders():
    assert names({}, seeds=[5]) == ["seed=5"]
    grid = {"steps": [1e3], "hidden_sizes": [[64, 32]], "normalize": [True]}
    assert names(grid) == ["hidden_sizes=64x32,normalize=true,steps=1000/seed=0"]
    odd = names({"env_kwargs.a": ["../b", "..:b", "é" * 300, "é" * 301]})
    assert len(set(odd)) == 4
    assert all(name.count("/") == 1 and len(name.encode()) < 200 for name in odd)


def test_a_grid_is_read_from_flags():
    words = ["tau=0.005,1e-2", "hidden-sizes=[8,8],(4,)", "normalize=true,false", "env=A-v0,m:B-v1"]
    more = ["loss=m:L(a=1,b='),'),m:K", "actor_keys=[a,b],[a]", "env_kwargs.g=None,8"]
    flags = parse(["sweep", "--seeds", "0,1", "2", "--grid", *words, "--grid", *more])
    assert flags["seeds"] == [0, 1, 2]
    assert flags["grid"] == {
        "tau": [0.005, 0.01],
        "hidden_sizes": [[8, 8], (4,)],
        "normalize": [True, False],
        "env": ["A-v0", "m:B-v1"],
        "loss": ["m:L(a=1,b='),')", "m:K"],
        "actor_keys": [["a", "b"], ["a"]],
        "env_kwargs.g": [None, 8],
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Pendulum-v1", "required: --seeds"),
        ("--seeds 0 1 Pendulum-v1", "put Pendulum-v1 first"),
        ("Pendulum-v1 --seeds 0 0", "repeats a seed"),
        ("Pendulum-v1 --seeds 0-2", "must be a whole number"),
        ("Pendulum-v1 --seeds 0 --seed 1", "takes no seed"),
        ("Pendulum-v1 --seeds 0 --jobs 0", "above 0"),
        ("Pendulum-v1 --seeds 0 --grid tua=1", "Did you mean 'tau'"),
        ("Pendulum-v1 --seeds 0 --grid tau=0.1,7", "tau is 7"),
        ("Pendulum-v1 --seeds 0 --grid tau=0.1 0.2", "such as tau=0.005,0.02"),
        ("Pendulum-v1 --seeds 0 --grid tau=0.1,0.2,lr=1", "with a space"),
        ("Pendulum-v1 --seeds 0 --grid tau=", "one or more values"),
        ("Pendulum-v1 --seeds 0 --grid tau=0.01,1e-2", "tau=0.01 twice"),
        ("Pendulum-v1 --seeds 0 --grid tau=0.1 --tau 0.2", "both in the grid"),
        ("Pendulum-v1 --seeds 0 --grid env_kwargs.g=1 --env-kwargs g=2", "both in the grid"),
        ("Pendulum-v1 --seeds 0 --grid tau.x=1", "tau is {'x': 1}"),
        ("Pendulum-v1 --seeds 0 --grid ray_address=local", "the whole sweep"),
    ],
)
def test_bad_flags_are_refused_before_any_run(line, message, capsys, tmp_path):
    assert main(["sweep", *line.split()]) == 2
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": 3}, "must be a list"),
        ({"seeds": range(10**12)}, "more than the 10,000"),
        ({"grid": {"lr": range(200), "tau": range(200)}}, "40,000 runs"),
        ({"grid": {"tau": 0.1}}, "must be a list"),
        ({"grid": [("tau", [0.1])]}, "must be a dict"),
        ({"grid": {"actor": [lambda a: a, lambda a: a]}}, "its own name"),
        ({"logger": object()}, "Give its name"),
        ({"callback": partial(print, threading.Lock())}, "cannot be sent"),
    ],
)
def test_bad_arguments(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        sweep("Pendulum-v1", **{"seeds": [0], "out": "out"} | options)
    assert not any(tmp_path.iterdir())


def claim(out=None, **shared):
    runs = plan({}, TASK, [0], {})
    with sweep_folder(out, TASK | shared, runs) as path:
        (path / "seed=0").mkdir(exist_ok=True)
        (path / "seed=0/settings.toml").touch()
    return path.as_posix()


def test_a_folder_holds_runs_of_one_set_of_shared_settings(tmp_path):
    assert claim(hidden_sizes=(8,), warmup_steps=1e3, steps=10) == "runs/Pendulum-v1-sweep"
    assert claim(hidden_sizes=[4]) == "runs/Pendulum-v1-sweep-2"
    assert claim(hidden_sizes=[8], warmup_steps=1000, steps=20) == "runs/Pendulum-v1-sweep"
    with pytest.raises(InputError, match=r"hidden_sizes was \[4\], and now it is not given"):
        claim("runs/Pendulum-v1-sweep-2")
    with pytest.raises(InputError, match="holds a single run"):
        claim("runs/Pendulum-v1-sweep/seed=0")
    (tmp_path / "runs/Pendulum-v1-sweep/sweep.toml").unlink()
    with pytest.raises(InputError, match=r"no sweep\.toml"):
        claim("runs/Pendulum-v1-sweep")


def test_dates_tell_sweeps_and_runs_apart():
    days = [date(2020, 1, 1), date(2021, 1, 1)]
    folders = [claim(env_kwargs={"start": day}) for day in [*days, days[0]]]
    assert folders[0] == folders[2] != folders[1]
    assert names({"env_kwargs.start": days})[1] == "env_kwargs.start=2021-01-01/seed=0"


def test_the_runs_of_another_lambda_are_not_taken_over():
    claim("out", env=lambda: 1), claim("out", env=lambda: 1)
    with pytest.raises(InputError, match="in which env was"):
        claim("out", env=lambda: 2)


def test_by_default_each_job_has_one_core(monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 8)
    small, wide = (resolve(TASK | {"hidden_sizes": (256, 256), "threads": n}) for n in (None, 4))
    assert cores.jobs_here([small], None) == 8
    assert cores.jobs_here([small, wide], None) == 2
    assert cores.jobs_here([resolve(TASK | {"device": "cuda"})], None) == 1
    with pytest.warns(UserWarning, match="fight over 8 cores"):
        assert cores.jobs_here([wide] * 3, 5) == 3
