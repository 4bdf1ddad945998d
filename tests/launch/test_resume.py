import os
import random
import shutil
import signal
import subprocess
import sys
import time

import gymnasium as gym
import psutil
import pytest
import torch

from modularl_td3 import InputError, RunError, resume, train
from modularl_td3.recipes.catalog import RECIPES
from modularl_td3.storage import versions
from modularl_td3.storage.checkpoints import Checkpoints
from modularl_td3.storage.metrics_file import read_metrics
from modularl_td3.storage.settings_file import read_settings, write_settings
from tests.recipes.runs import CASES, ROOT, TINY_REPLAY, Walk, assert_same_run, python

RESUME_ALL = "import sys, modularl_td3 as m; [m.resume(path, steps=160) for path in sys.argv[1:]]"


@pytest.mark.parametrize(
    ("recipes", "compile"),
    [
        pytest.param(list(RECIPES), False, id="eager"),
        pytest.param(["td3"], True, id="td3 compiled", marks=pytest.mark.compiles),
        pytest.param(list(RECIPES), True, id="compiled", marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:Pruning reaches", "error:.*(eagerly|uncompiled)")
def test_half_a_run_and_a_resume_in_a_new_process_equal_the_whole(recipes, compile, tmp_path):
    for recipe in recipes:
        settings = CASES[recipe] | {"recipe": recipe, "compile": compile}
        train(**settings, steps=160, out=tmp_path / "whole" / recipe)
        train(**settings, steps=80, out=tmp_path / "half" / recipe)
    moved = (tmp_path / "half").rename(tmp_path / "moved")
    done = python("-c", RESUME_ALL, *moved.iterdir())
    assert done.returncode == 0, done.stderr
    for recipe in recipes:
        assert_same_run(moved / recipe, tmp_path / "whole" / recipe)


@pytest.mark.parametrize("recipe", ["td3-memories", "ppo-transformer"])
def test_a_run_that_ended_within_a_batch_can_be_extended(recipe, tmp_path):
    train(**CASES[recipe], recipe=recipe, steps=100, out=tmp_path / "whole")
    train(**CASES[recipe], recipe=recipe, steps=54, out=tmp_path / "part")
    resume(tmp_path / "part", steps=100)
    assert_same_run(tmp_path / "part", tmp_path / "whole")


@pytest.mark.parametrize(
    ("number", "exit"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_exits(number, exit, tmp_path):
    def interrupt(run):
        if run.step == 60:
            signal.raise_signal(number)

    settings = CASES["dqn"] | {"recipe": "dqn", "steps": 100}
    train(**settings, out=tmp_path / "whole")
    with pytest.raises(exit):
        train(**settings, out=tmp_path / "cut", callback=interrupt)
    assert Checkpoints(tmp_path / "cut" / "checkpoints").steps()[-1] == 60
    resume(tmp_path / "cut", callback=None)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_serves(tmp_path):
    settings = CASES["dqn"] | {"recipe": "dqn", "steps": 100, "checkpoint_every": 60}
    train(**settings, out=tmp_path / "whole")
    damaged = shutil.copytree(tmp_path / "whole", tmp_path / "damaged")
    next(damaged.glob("checkpoints/*step-100/**/state.td3")).write_bytes(b"modularl")
    with pytest.raises(InputError, match=r"step 100 .* is damaged.*--checkpoint 60"):
        resume(damaged)
    resume(damaged, checkpoint=60)
    assert_same_run(damaged, tmp_path / "whole")


@pytest.mark.parametrize(("n_steps", "ends"), [(1, [39]), (3, [38, 39])])
def test_an_env_that_cannot_be_restored_is_cut_as_a_truncation(n_steps, ends, tmp_path):
    train(Walk, **TINY_REPLAY, steps=40, n_steps=n_steps, out=tmp_path)
    with pytest.warns(UserWarning, match="cannot be restored"):
        rows = resume(tmp_path, steps=60).replay_buffer[:]
    assert rows["observation"][38:42, 0].tolist() == [38, 39, 0, 1]
    assert rows["next", "truncated"].flatten().nonzero().flatten().tolist() == ends
    assert not rows["next", "terminated"].any()


def test_what_a_resume_cannot_honour_is_refused(tmp_path):
    train(lambda: Walk(), **TINY_REPLAY, steps=40, out=tmp_path)
    with pytest.raises(InputError, match="pass the function itself as env="):
        resume(tmp_path, steps=60)
    with pytest.raises(InputError, match="has done 40"):
        resume(tmp_path, steps=20, env=Walk)
    with pytest.raises(InputError, match="now has action_high"):
        resume(tmp_path, steps=60, env=lambda: gym.wrappers.RescaleAction(Walk(), -1, 2))
    with pytest.warns(UserWarning, match="cannot be restored"):
        assert resume(tmp_path, steps=60, env=Walk).step == 60
        assert resume(tmp_path, steps=80, env=lambda: Walk()).step == 80


@pytest.mark.parametrize("edit", [{"gamma": 0.5}, {"actor_lr": 0.5}, {"env": "builtins:dict()"}])
def test_an_edit_that_would_change_the_run_is_refused(edit, tmp_path):
    train(Walk, **TINY_REPLAY, steps=40, out=tmp_path)
    write_settings(tmp_path / "settings.toml", read_settings(tmp_path / "settings.toml") | edit)
    with pytest.raises(InputError, match=f"{next(iter(edit))} is now"):
        resume(tmp_path, steps=60)


def test_a_run_whose_checkpoints_were_deleted_keeps_its_results(tmp_path):
    train(Walk, **TINY_REPLAY, steps=40, out=tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    policy = (tmp_path / "policy.td3").read_bytes()
    with pytest.raises(InputError, match="holds no checkpoint"):
        resume(tmp_path)
    assert (tmp_path / "policy.td3").read_bytes() == policy


def test_a_crash_after_a_step_back_leaves_no_hole_in_the_metrics(tmp_path):
    train(**CASES["dqn"], recipe="dqn", steps=100, checkpoint_every=60, out=tmp_path)
    with pytest.raises(ZeroDivisionError):
        resume(tmp_path, checkpoint=60, callback=lambda run: 1 / 0)
    resume(tmp_path, steps=120, callback=None)
    assert read_metrics(tmp_path / "metrics.csv")["step"].tolist() == [*range(20, 121, 20)]


def test_an_env_that_cannot_be_restored_gets_new_episodes(tmp_path):
    def env():
        return gym.Wrapper(gym.make("Pendulum-v1", max_episode_steps=1))

    train(env, **TINY_REPLAY, steps=40, out=tmp_path)
    with pytest.warns(UserWarning, match="cannot be restored"):
        starts = resume(tmp_path, steps=80, env=env).replay_buffer[:]["observation"]
    assert len(starts.unique(dim=0)) == 80


@pytest.mark.slow
@pytest.mark.processes
def test_a_dead_worker_leaves_a_checkpoint_that_resumes_exactly(tmp_path):
    others = set(psutil.Process().children())

    def kill_a_worker(run):
        if run.step == 60:
            new = set(psutil.Process().children()) - others
            next(child for child in new if "spawn_main" in " ".join(child.cmdline())).kill()

    settings = TINY_REPLAY | {"env": "Pendulum-v1", "workers": 2, "steps": 100}
    with pytest.raises(RunError, match=r"(?s)[Ww]orker.*modularl-td3 resume"):
        train(**settings, out=tmp_path / "cut", callback=kill_a_worker)
    resumed = resume(tmp_path / "cut", callback=None).learner.state_dict()
    whole = train(**settings, out=tmp_path / "whole").learner.state_dict()
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


@pytest.mark.slow
def test_twenty_kills_change_nothing(tmp_path):
    settings = CASES["td3"] | {"steps": 8000, "checkpoint_every": 40, "buffer_size": 8000}
    train(**settings, out=tmp_path / "whole")
    killed = tmp_path / "killed"
    killed.mkdir()
    shutil.copy(tmp_path / "whole" / "settings.toml", killed)
    checkpoints, scratch = Checkpoints(killed / "checkpoints"), killed / "checkpoints" / ".scratch"
    moments, during_a_save = random.Random(0), 0
    for kill in range(20):
        before = checkpoints.steps()
        command = [sys.executable, "-m", "modularl_td3", "resume", killed]
        with subprocess.Popen(command, cwd=ROOT) as process:
            while checkpoints.steps() == before and process.poll() is None:
                time.sleep(0.01)
            time.sleep(moments.uniform(0, 0.3))
            while kill % 2 and not scratch.exists() and process.poll() is None:
                os.sched_yield()
            process.kill()
        assert process.returncode == -signal.SIGKILL
        during_a_save += scratch.exists()
    print(f"{during_a_save} of 20 kills fell during a save")
    assert during_a_save >= 5
    resume(killed)
    assert_same_run(killed, tmp_path / "whole")


def test_a_setting_that_is_younger_than_the_run_may_be_written_in_at_its_default(tmp_path):
    path = shutil.copytree(ROOT / "tests" / "stored_runs" / "v1" / "dqn", tmp_path / "run")
    saved = read_settings(path / "settings.toml")
    write_settings(path / "settings.toml", saved | {"adam_betas": [0.5, 0.9]})
    with pytest.raises(InputError, match=r"adam_betas is now .* trained with \[0.9, 0.999\]"):
        resume(path, steps=80)
    write_settings(path / "settings.toml", saved | {"adam_betas": [0.9, 0.999]})
    assert resume(path, steps=80).step == 80


def test_a_run_resumes_though_it_switched_off_part_of_its_preset(tmp_path):
    train("PendulumNoVel-v1", **TINY_REPLAY | {"preset": True}, history=0, steps=40, out=tmp_path)
    assert resume(tmp_path, steps=60).step == 60


def test_the_loops_state_is_migrated_or_named_as_newer(tmp_path, monkeypatch):
    def add_steps(state):
        return state | {"step": state["step"] + 1000}

    train(Walk, **TINY_REPLAY, steps=40, out=tmp_path)
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    state = checkpoints.load()
    version = state.pop("format_version")
    checkpoints.save(state, 40)
    with monkeypatch.context() as patched:
        patched.setitem(versions.MIGRATIONS, "loop", [add_steps])
        with pytest.raises(InputError, match="has done 1,040"):
            resume(tmp_path, steps=60)
    checkpoints.save(state | {"format_version": version + 1}, 40)
    with pytest.raises(InputError, match=f"format version {version + 1}, which is newer"):
        resume(tmp_path, steps=60)
