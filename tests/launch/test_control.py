"""Stopping a run, watching it, and what it refuses at once."""

import math
import signal
import sys

import pytest
import torch

from modularl_td3 import InputError, TD3Recipe, load_policy, resume, train
from modularl_td3.cli import main
from modularl_td3.launch.resolve import resolve
from modularl_td3.policies.policy_file import read_policy
from modularl_td3.recipes.catalog import RECIPES
from modularl_td3.settings.declaration import settings_of
from modularl_td3.storage.checkpoints import Checkpoints
from tests.recipes.runs import ROOT, TINY_REPLAY, Walk, assert_same_run

RESET = pytest.mark.filterwarnings("ignore:The environment's state cannot be restored")


@pytest.fixture
def run_tiny(tmp_path):
    def run(env="Pendulum-v1", out="run", **settings):
        return train(env, out=tmp_path / out, **TINY_REPLAY | {"steps": 100} | settings)

    return run


def short_walk(length=3):
    return Walk(length=length)


def long_walk():
    return Walk(length=9)


class Improving(Walk):
    """Episodes of 20 steps, whose returns are 20, 40, 60, ..."""

    def __init__(self):
        super().__init__(length=20)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 1.0 + (self.total - 1) // 20, *rest


class Robot(Walk):
    open_now = most_open = 0

    def __init__(self):
        super().__init__(length=2)
        Robot.open_now += 1
        Robot.most_open = max(Robot.most_open, Robot.open_now)

    def close(self):
        Robot.open_now -= 1


def test_a_stopped_run_is_saved_and_resumes_as_if_it_never_stopped(run_tiny):
    run = run_tiny(callback=lambda run: run.step == 60 and run.stop())
    assert run.step == read_policy(run.path / "policy.td3")[0]["step"] == 60
    assert_same_run(resume(run.path, callback=None).path, run_tiny(out="whole").path)


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit, KeyboardInterrupt])
def test_a_callback_that_raises_loses_nothing(error, run_tiny, tmp_path):
    policies = []

    def prune(run):
        if run.step == 60:
            policies.append(run.policy)
            raise error

    with pytest.raises(error):
        run_tiny(callback=prune)
    torch.testing.assert_close(load_policy(tmp_path / "run").state_dict(), policies[0].state_dict())
    assert Checkpoints(tmp_path / "run" / "checkpoints").steps()[-1] == 60
    assert_same_run(resume(tmp_path / "run", callback=None).path, run_tiny(out="whole").path)


def test_a_second_ctrl_c_in_a_callback_does_not_wait_for_a_save(run_tiny, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_tiny(callback=lambda run: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert Checkpoints(tmp_path / "run" / "checkpoints").steps() == [0]


def test_an_evaluation_that_raises_loses_nothing(run_tiny, tmp_path):
    broken = []
    with pytest.raises(ZeroDivisionError):
        run_tiny(
            lambda: 1 / 0 if broken else Walk(), eval_every=40, eval_envs=1, callback=broken.append
        )
    assert Checkpoints(tmp_path / "run" / "checkpoints").steps()[-1] == 40


@RESET
def test_a_run_ends_at_the_first_evaluation_that_is_good_enough(run_tiny):
    settings = {"eval_every": 40, "eval_episodes": 1, "eval_envs": 1}
    assert run_tiny(short_walk, "never", stop_at_return=3.5, **settings).step == 100
    run = run_tiny(short_walk, stop_at_return=3, **settings)
    assert run.step == Checkpoints(run.path / "checkpoints").steps()[-1] == 40
    assert resume(run.path).step == 40
    assert resume(run.path, steps=200).step == 80


def test_without_evaluations_the_training_return_counts(run_tiny):
    assert run_tiny(Improving, stop_at_return=50).step == 60


def test_the_metrics_are_the_rows_so_far(run_tiny):
    seen = []
    run = run_tiny(Improving, steps=60, callback=lambda run: seen.append(run.metrics))
    returns = [[row["episode_return"] for row in rows] for rows in seen]
    assert returns == [[20], [20, 40], [20, 40, 60]]
    assert ["loss_qvalue" in row for row in run.metrics] == [False, True, True]
    with pytest.warns(UserWarning, match="cannot be restored"):
        run = resume(run.path, steps=80, callback=None)
    assert [row["step"] for row in run.metrics] == [20, 40, 60, 80]


def test_a_quiet_run_prints_nothing_and_still_warns(run_tiny, capfd):
    with pytest.warns(UserWarning, match="Nothing will be learned"):
        run = run_tiny(quiet=True, preset=True, updates_per_step=0, num_envs=3)
        resume(run.path, steps=150, quiet=True)
        assert capfd.readouterr() == ("", "")
        resume(run.path, steps=200)
    assert "step 201" in capfd.readouterr().err


def test_a_policy_is_evaluated_on_another_plant(run_tiny):
    run = run_tiny(short_walk, steps=40, env_kwargs={"length": 4})
    assert run.evaluate(1).tolist() == [4]
    assert run.evaluate(1, env_kwargs={"length": 6}).tolist() == [6]
    assert run.evaluate(1, env=f"{__name__}:long_walk()").tolist() == [9]


def test_evaluation_opens_no_more_envs_than_training_had(run_tiny, monkeypatch):
    monkeypatch.setattr(Robot, "most_open", 0)
    run = run_tiny(Robot, steps=40)
    assert (run.evaluate(10).tolist(), Robot.most_open) == ([2] * 10, 1)
    run.evaluate(10, num_envs=5)
    assert Robot.most_open == 5


@RESET
def test_resume_refuses_another_env(run_tiny):
    path = run_tiny(short_walk, steps=40).path
    for other in long_walk, f"{__name__}:long_walk()", f"{__name__}:short_walk(5)", "Pendulum-v1":
        with pytest.raises(InputError, match=r"env is .* but the run was trained with.*init_from"):
            resume(path, steps=60, env=other)
    assert resume(path, steps=60, env=short_walk).step == 60
    with pytest.raises(InputError, match="init_from"):
        resume(run_tiny(out="id", steps=40).path, steps=60, env=short_walk)


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ("--hidden-sizes 1e6 1e6", "65,536"),
        ("--critic-hidden-sizes 1e6 1e6", "65,536"),
        ("--num-envs 1e8", "1,048,576"),
        ("--batch-size 1e9", "4,194,304"),
        ("--frames-per-batch 1e9", "16,777,216"),
        ("--eval-episodes 1e9", "100,000"),
        ("--atoms 1e7 --recipe fast-td3", "10,000"),
        ("--num-critics 1e6", "1,000"),
        ("--n-steps 1e6", "1,000"),
        ("--updates-per-step 1e12", "10,000"),
        ("--buffer-size 1e9 --replay prioritized", "134,217,728"),
        ("--history 1e6", "4,096"),
    ],
)
def test_an_absurd_size_is_refused_before_anything_is_built(flags, limit, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "modularl_td3.launch.runs", None)
    assert main(["train", "Pendulum-v1", *flags.split()]) == 2
    error = capsys.readouterr().err
    assert flags.split()[0][2:].replace("-", "_") in error
    assert f"at most {limit}" in error


class ManyQuantiles(TD3Recipe):
    def critic_outputs(self):
        return 10**12


@pytest.mark.parametrize(
    ("settings", "culprit"),
    [
        ({"hidden_sizes": (60_000,) * 900}, "hidden_sizes"),
        ({"recipe": ManyQuantiles}, "hidden_sizes"),
        ({"batch_size": 4_000_000, "hidden_sizes": (60_000,), "num_critics": 900}, "batch_size"),
    ],
)
def test_sizes_that_are_too_much_together_are_refused(settings, culprit, run_tiny):
    with pytest.raises(InputError, match=f"at these sizes needs .* Lower {culprit}"):
        run_tiny(**settings)


def test_the_manual_states_every_limit_of_every_recipe():
    rows = (ROOT / "docs" / "runs.md").read_text().splitlines()
    declared = [item for kind in RECIPES.values() for item in settings_of(kind).items()]
    limited = {name for name, known in declared if 1 < known.rule.most < math.inf}
    assert len(limited) > 20
    for name, limit in {(name, known.rule.most) for name, known in declared if name in limited}:
        assert any(f"`{name}`" in row and f"| {limit:,} |" in row for row in rows), name


def test_an_own_setting_does_not_get_the_limit_of_another_recipes():
    class Patient(TD3Recipe):
        epochs: int = 1

    assert resolve({"env": "Pendulum-v1", "recipe": Patient, "epochs": 20_000}).epochs == 20_000


def test_a_default_dtype_or_device_is_named(run_tiny):
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(InputError, match=r"set_default_dtype\(torch.float32\)"):
            run_tiny()
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.device("meta"), pytest.raises(InputError, match="default device is meta"):
        run_tiny()
