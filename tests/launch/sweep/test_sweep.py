import os
import shlex
import signal
import sys
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import psutil
import pytest

import modularl_td3 as td3
from modularl_td3.cli import main
from modularl_td3.errors import RunError
from modularl_td3.launch.sweep.api import sweep
from modularl_td3.storage.checkpoints import Checkpoints
from modularl_td3.storage.folder import RunFolder
from tests.collectors.worker_checks import is_alive, running_script, wait_until
from tests.launch.sweep.small import SMALL, dawdle, note_step, noted_steps, press_ctrl_c
from tests.recipes.runs import assert_same_run

pytestmark = pytest.mark.processes

FLAGS = "--no-preset --no-compile --hidden-sizes 8 --batch-size 8 --steps 60 --eval-every 0"
SCRIPT = """
from modularl_td3.launch.sweep.api import sweep
from tests.launch.sweep.small import SMALL, dawdle

if __name__ == "__main__":
    settings = SMALL | {"steps": 4000}
    sweep("Pendulum-v1", seeds=[0, 1, 2], jobs=2, out="out", callback=dawdle, **settings)
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


def saved_step(path):
    return Checkpoints(RunFolder(path).checkpoints).steps()[-1]


def assert_single_run(path, env="Pendulum-v1", **settings):
    single = td3.train(env, **SMALL | settings, quiet=True).path
    assert_same_run(path, single)
    assert (path / "settings.toml").read_text() == (single / "settings.toml").read_text()


def test_each_run_is_the_single_run_and_a_repeat_does_only_what_is_missing(capfd):
    options = {"grid": {"tau": [0.1, 0.2]}, "jobs": 2, "callback": note_step} | SMALL
    paths = sweep("Pendulum-v1", seeds=[0], **options)
    assert paths == [Path(f"runs/Pendulum-v1-sweep/tau={tau}/seed=0") for tau in (0.1, 0.2)]
    assert RunFolder(paths[0]).name == "Pendulum-v1-sweep/tau=0.1/seed=0"
    lines = capfd.readouterr().err.splitlines()
    assert "Finished: tau=0.2/seed=0  60/60" in lines
    assert not any(line.startswith(("Training", "step")) for line in lines)
    assert_single_run(paths[1], tau=0.2)

    written = (paths[0] / "metrics.csv").stat().st_mtime_ns
    paths = sweep("Pendulum-v1", seeds=[0, 7], **options | {"grid": {"tau": [0.1]}})
    assert (paths[0] / "metrics.csv").stat().st_mtime_ns == written
    assert_single_run(paths[1], tau=0.1, seed=7)

    [path] = sweep("Pendulum-v1", seeds=[7], **options | {"grid": {"tau": [0.1]}, "steps": 100})
    assert noted_steps(path) == [20, 40, 60, 80, 100]
    assert_single_run(path, tau=0.1, seed=7, steps=100)


def test_a_failed_run_stops_no_other_and_is_tried_again(capfd):
    def fail(run):
        note_step(run)
        if run.step == 40 and run.path.name == "seed=0":
            raise KeyError("the cause")
        if noted_steps(run.path) == [20, 40] and run.path.name == "seed=1":
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"seeds": [0, 1, 2], "jobs": 1, "callback": fail, "quiet": True} | SMALL
    with pytest.raises(RunError, match=r"(?s)2 of 3 .*seed=0: KeyError.*seed=1: .* was killed"):
        sweep("Pendulum-v1", **options, out="out")
    shown = capfd.readouterr().err
    assert shown.startswith("seed=0 failed. Traceback") and "Finished" not in shown
    assert [saved_step(f"out/seed={seed}") for seed in range(3)] == [40, 0, 60]

    for seed, path in enumerate(sweep("Pendulum-v1", **options, out="out")[:2]):
        assert_single_run(path, seed=seed)
    assert capfd.readouterr().err == ""


def test_the_exit_status_tells_of_failures(capsys):
    def command(line):
        return main(shlex.split(f"sweep {line} {FLAGS} --seeds 0 --jobs 2"))

    assert command("Pendulm-v1 --out none") == 2
    assert not Path("none").exists()
    assert command("--grid env=Pendulum-v1,Pendulm-v1 --out some") == 1
    assert "1 of 2 runs failed" in capsys.readouterr().err
    assert command("--grid env=Pendulum-v1 --out some") == 0


def test_parts_that_cannot_be_imported_and_a_task_registered_here(monkeypatch):
    class Own(td3.TD3Recipe):
        weight: float = td3.setting(1.0, "a setting of its own")

        def review(self, row):
            return f"The weight is {self.weight}."

    spec = gym.envs.registration.EnvSpec("Here-v0", gym.spec("Pendulum-v1").entry_point)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    options = {"recipe": Own, "actor": lambda a: td3.make_actor(a), "weight": 2} | SMALL
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sweep("Here-v0", seeds=[0, 1], jobs=2, out="out", **options | {"steps": 40})
    assert [str(warning.message) for warning in caught].count("The weight is 2.0.") == 1
    with warnings.catch_warnings(action="ignore"):
        [path] = sweep("Here-v0", seeds=[0], out="out", **options)
    assert saved_step(path) == 60


def test_a_run_that_ends_early_by_itself_is_finished(capsys):
    options = SMALL | {"eval_every": 20, "eval_episodes": 1, "stop_at_return": -1e6}
    options |= {"seeds": [0], "env_kwargs": {"max_episode_steps": 3}}
    for _ in range(2):
        [path] = sweep("Pendulum-v1", **options)
    assert saved_step(path) == 20
    assert "of which 1 are finished" in capsys.readouterr().err


def test_a_run_has_the_environment_variables_of_its_own_sweep(monkeypatch):
    def note(run):
        (run.path / "seen").write_text(repr([os.environ.get(name) for name in ("HOME", "PLANT")]))

    options = SMALL | {"seeds": [0], "steps": 40, "callback": note}
    sweep("Pendulum-v1", out="first", **options)
    monkeypatch.delenv("HOME")
    monkeypatch.setenv("PLANT", "heavy")
    [path] = sweep("Pendulum-v1", out="second", **options)
    assert (path / "seen").read_text() == "[None, 'heavy']"


def test_a_signal_to_the_sweep_alone_saves_its_runs():
    interrupt = partial(press_ctrl_c, os.getpid())
    with pytest.raises(KeyboardInterrupt):
        options = SMALL | {"steps": 4000, "callback": interrupt}
        sweep("Pendulum-v1", seeds=[0, 1], jobs=1, out="out", **options)
    assert 40 <= saved_step("out/seed=0") == noted_steps("out/seed=0")[-1] < 4000
    assert not Path("out/seed=1").exists()


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [
        (os.killpg, signal.SIGINT, -signal.SIGINT),
        pytest.param(os.killpg, signal.SIGTERM, 143, marks=pytest.mark.slow),
        pytest.param(os.kill, signal.SIGKILL, -signal.SIGKILL, marks=pytest.mark.slow),
    ],
    ids=["ctrl-c", "sigterm", "kill"],
)
def test_every_run_is_saved_when_the_sweep_is_ended(send, number, status, tmp_path):
    paths = [Path(f"out/seed={seed}") for seed in (0, 1)]
    with running_script(tmp_path, SCRIPT) as script:
        wait_until(lambda: all(map(noted_steps, paths)))
        descendants = psutil.Process(script.pid).children(recursive=True)
        send(script.pid, number)
        assert script.wait() == status
        wait_until(lambda: not any(map(is_alive, descendants)))
        assert script.stdout.read().count("Stopping") == (number != signal.SIGKILL)
    assert [saved_step(path) for path in paths] == [noted_steps(path)[-1] for path in paths]
    assert not Path("out/seed=2").exists()

    steps = max(map(saved_step, paths)) + 20
    options = SMALL | {"steps": steps, "callback": dawdle}
    sweep("Pendulum-v1", seeds=[0, 1], jobs=2, out="out", **options)
    assert_single_run(paths[1], seed=1, steps=steps)


@pytest.mark.slow
def test_a_script_without_the_guard_is_told_so(tmp_path):
    with running_script(tmp_path, SCRIPT.replace('__name__ == "__main__"', "True")) as script:
        assert 'starts the sweep under `if __name__ == "__main__":`' in script.stdout.read()


@pytest.mark.slow
def test_a_run_may_have_workers():
    [path] = sweep("Pendulum-v1", seeds=[0], workers=1, **SMALL)
    assert_single_run(path, workers=1)


@pytest.mark.slow
@pytest.mark.compiles
def test_runs_that_start_together_compile_each_source_once(tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    settings = SMALL | {"compile": True}
    paths = sweep("Pendulum-v1", seeds=[0, 1], grid={"tau": [0.1, 0.2]}, jobs=2, **settings)
    words = (tmp_path / "calls").read_text().split()
    built = [word for word in words if word.endswith(".so")]
    assert 0 < len(built) == len(set(built)) == len(list(tmp_path.glob("cache/*/*.so")))
    assert_single_run(paths[-1], compile=True, seed=1, tau=0.2)
    assert len(list(tmp_path.glob("cache/*/*.so"))) == len(built)
