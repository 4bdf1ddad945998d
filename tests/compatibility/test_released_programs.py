"""The examples and the manual's programs of each release keep working. They are never edited."""

import runpy
from functools import partial
from pathlib import Path

import pytest
import torch

import modularl_td3
from modularl_td3.cli import main as command
from tests.compatibility.released import FOLDER, RELEASES, digest, digests
from tests.manual.belongings import BELONGINGS
from tests.manual.reader import follow
from tests.recipes.runs import ROOT, TINY_REPLAY, WINDOW

FIRST = FOLDER / "release_781480f"  # its pages had fragments, which are whole programs here
KEPT = sorted(
    path
    for release in RELEASES
    for path in (*release.rglob("*.md"), *release.glob("examples/*.py"))
)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def program(name, run_name="__main__"):
    kept = FIRST / f"{name}.py"
    return runpy.run_path(kept if kept.exists() else ROOT / f"{name}.py", run_name=run_name)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_each_released_program_stands_unchanged_or_is_kept(release):
    lost = [
        name
        for name, released in digests(release).items()
        if released not in (digest(ROOT, name), digest(release, name))
    ]
    commit = release.name.removeprefix("release_")
    assert not lost, f"Run python -m tests.compatibility.released {commit}"


@pytest.mark.parametrize("path", KEPT, ids=lambda path: str(path.relative_to(FOLDER)))
def test_a_kept_program_runs(path, empty_folder, cut_down):
    if path.suffix == ".py":
        runpy.run_path(path, run_name="__main__")
    else:
        for make in BELONGINGS.get(path.stem, ()):
            make()
        follow(path)


def test_the_example_task_is_solved_by_its_controller(capsys):
    program("examples/custom_task")
    assert capsys.readouterr().out == "100% of the pucks reached the goal\n"


@pytest.mark.parametrize("name", ["custom_trainer", "collector_pipeline", "torchrl_trainer"])
def test_an_example_trainer_fits_its_critics(name, no_compiler, monkeypatch):
    losses, build = [], modularl_td3.TD3Loss
    monkeypatch.setattr(
        modularl_td3, "TD3Loss", lambda *a, **k: losses.append(build(*a, **k)) or losses[0]
    )
    program(f"examples/{name}", run_name=None)["main"](steps=1200)
    batch = modularl_td3.make_env("Pendulum-v1", num_envs=8, seed=0).rollout(50).flatten()
    values = losses[0].value_loss(batch)[1]["pred_value"]
    # Untrained critics give values near 0, which have nothing to do with the rewards.
    assert values.mean() < -3
    assert torch.stack([values[0], batch["next", "reward"].flatten()]).corrcoef()[0, 1] > 0.8


@pytest.mark.parametrize(
    ("page", "outcome"),
    [
        ("readme", lambda names: names["losses"]["pred_value"].shape == (2, 256)),
        ("loss", lambda names: names["batch"]["td_error"].shape == (256,)),
        ("networks", lambda names: names["batch"]["next", "history"].shape[:3] == (4, 10, 4)),
        ("replay", lambda names: len(names["recent"]) == 300),
        ("composing", lambda names: names["learner"].critic_updates == 75),
        ("modularl_migration", lambda names: hasattr(names["TD3"], "act_train")),
    ],
)
def test_a_page_of_the_manual_runs(page, outcome, no_compiler):
    assert outcome(program(f"manual/{page}"))


@pytest.mark.compiles
@pytest.mark.filterwarnings("error:.*(eagerly|uncompiled)")
def test_the_manuals_run_learns_pendulum_and_exports(capsys):
    assert program("manual/runs")["run"].evaluate(20).mean() > -250  # untrained: below -1,100

    modularl_td3.train("Pendulum-v1", **TINY_REPLAY | WINDOW | {"history": 4}, steps=20, out="past")
    assert command(["export", "past", "history-policy.pt2"]) == 0
    for file in "policy.pt2", "policy.onnx":
        assert command(["export", "runs/pendulum", file]) == 0
    names = program("manual/export")
    assert names["rollout"]["next", "reward"][0, -50:].mean() > -1  # it holds the pole upright
    assert names["window"][0, :, -1].tolist() == [1, 1, 1, 1]


@pytest.mark.processes
def test_the_manuals_run_with_workers_starts(monkeypatch):
    short = partial(modularl_td3.train, **TINY_REPLAY, steps=40, out="run")
    monkeypatch.setattr(modularl_td3, "train", short)
    program("manual/distributed")
    assert Path("run/metrics.csv").read_text().splitlines()[-1].startswith("40,")
