"""A run with a user's recipe, networks, loss or env_kwargs gets all that any run gets."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from modularl_td3 import InputError, TD3Recipe, load_policy, resume, train
from modularl_td3.cli import main
from modularl_td3.reports.plots import diagnostics
from modularl_td3.reports.run_groups import find_runs
from modularl_td3.storage.checkpoints import Checkpoints
from modularl_td3.storage.metrics_file import read_metrics
from modularl_td3.storage.settings_file import read_settings, write_settings
from tests.recipes import own
from tests.recipes.runs import TINY_REPLAY, Walk, assert_same_run, python

SETTINGS = {name: value for name, value in TINY_REPLAY.items() if name != "hidden_sizes"}
PARTS = {
    "actor": partial(own.actor, width=3),
    "critic": own.critic,
    "loss": partial(own.Reporting, weight=0.25),
}
NAMES = {
    "actor": "tests.recipes.own:actor(width=3)",
    "critic": "tests.recipes.own:critic",
    "loss": "tests.recipes.own:Reporting(weight=0.25)",
}


@pytest.fixture
def run_tiny(tmp_path):
    def run(env="Pendulum-v1", out="run", **settings):
        return train(env, out=tmp_path / out, **SETTINGS | {"steps": 60} | settings)

    return run


def command(*words):
    assert main([str(word) for word in words]) == 0


def test_a_new_process_resumes_from_the_folder_alone(run_tiny, tmp_path):
    cases = {
        "parts": PARTS,
        "recipe": {"recipe": own.Weighted, "weight": 0.25, "critic_hidden_sizes": (8,)},
        "env": {"env_kwargs": {"g": 2.0, "max_episode_steps": 7}, "hidden_sizes": (8,)},
    }
    for name, settings in cases.items():
        run_tiny(out=f"whole/{name}", steps=100, **settings)
        run_tiny(out=f"half/{name}", **settings)
    script = "import sys, modularl_td3 as m; [m.resume(path, steps=100) for path in sys.argv[1:]]"
    done = python("-c", script, *(tmp_path / "half").iterdir())
    assert done.returncode == 0, done.stderr
    for name in cases:
        assert_same_run(tmp_path / "half" / name, tmp_path / "whole" / name)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (PARTS, NAMES),
        (
            {"recipe": own.Weighted, "weight": 1},
            {"recipe": "tests.recipes.own:Weighted", "weight": 1},
        ),
    ],
    ids=["parts", "recipe"],
)
def test_python_flags_and_toml_give_one_run(given, named, run_tiny, tmp_path):
    run = run_tiny(**given)
    assert read_settings(run.path / "settings.toml").items() >= named.items()
    write_settings(tmp_path / "rest.toml", SETTINGS | {"env": "Pendulum-v1", "steps": 60})
    flags = [word for name, value in named.items() for word in (f"--{name}", value)]
    command("train", "--config", tmp_path / "rest.toml", *flags, "--out", tmp_path / "flags")
    command("train", "--config", run.path / "settings.toml", "--out", tmp_path / "toml")
    for other in tmp_path / "flags", tmp_path / "toml":
        assert_same_run(other, run.path)
        assert read_settings(other / "settings.toml") == read_settings(run.path / "settings.toml")


@pytest.mark.parametrize(
    "settings",
    [{"actor": own.actor, "critic": lambda a: own.critic(a)}, {"recipe": own.Weighted}],
    ids=["parts", "recipe"],
)
def test_the_commands_evaluate_and_export_an_own_actor(settings, run_tiny, tmp_path, capsys):
    run = run_tiny(**settings, env_kwargs={"max_episode_steps": 5})
    command("eval", run.path, "--json", "--episodes", 2, "--seed", 3)
    assert json.loads(capsys.readouterr().out)["returns"] == run.evaluate(2, seed=3).tolist()

    command("export", run.path, tmp_path / "policy.pt2")
    batch = TensorDict(observation=torch.randn(5, 3), batch_size=[5])
    exported = torch.export.load(tmp_path / "policy.pt2").module()(batch["observation"])
    torch.testing.assert_close(exported, run.policy(batch.copy())["action"])
    torch.testing.assert_close(exported, load_policy(run.path, actor=own.actor)(batch)["action"])


def local_recipe():
    class Inner(TD3Recipe):
        hidden_sizes = (4,)

    return Inner


@pytest.mark.parametrize(
    "given",
    [
        {"actor": lambda architecture: own.actor(architecture)},
        {"loss": partial(own.Reporting, weight=np.float32(0.5))},
        {"recipe": local_recipe()},
        {"env_kwargs": {"g": np.array(2.0)}},
    ],
    ids=lambda given: next(iter(given)),
)
def test_what_cannot_be_imported_is_passed_again(given, run_tiny):
    whole, half = run_tiny(out="whole", steps=80, **given), run_tiny(**given)
    with pytest.raises(InputError, match=f"as {next(iter(given))}=, to train or to resume"):
        resume(half.path, steps=80)
    resume(half.path, steps=80, **given)
    assert_same_run(half.path, whole.path)


def test_a_resume_takes_no_other_part_than_the_runs(run_tiny):
    path = run_tiny(loss=PARTS["loss"], env_kwargs={"g": 2.0}).path
    for other in {"loss": own.Reporting}, {"actor": own.actor}, {"env_kwargs": {"g": 3.0}}:
        with pytest.raises(InputError, match="but the run was trained with"):
            resume(path, steps=80, **other)
    with pytest.raises(InputError, match="gamma is not an argument of resume"):
        resume(path, steps=80, gamma=0.5)
    assert (
        resume(path, steps=80, loss=PARTS["loss"], env_kwargs={"g": 2.0}, recipe="td3").step == 80
    )


@pytest.mark.processes
def test_workers_get_the_actor_and_the_env_kwargs(run_tiny):
    run = run_tiny(**PARTS, workers=2, env_kwargs={"max_episode_steps": 5, "g": 0.0})
    assert read_metrics(run.path / "metrics.csv")["episodes"].tolist() == [4, 8, 12]
    rows = resume(run.path, steps=80).replay_buffer[:]
    gained = rows["next", "observation"][:, 2] - rows["observation"][:, 2]
    torch.testing.assert_close(gained, 3 * 0.05 * rows["action"][:, 0])  # torque alone, for 0.05 s


def test_env_kwargs_reach_training_and_evaluation(run_tiny):
    run = run_tiny(Walk, env_kwargs={"length": np.int64(7), "fault": None}, eval_every=60)
    metrics = read_metrics(run.path / "metrics.csv")
    assert (metrics["episode_return"][-1], metrics["eval_return"][-1]) == (7, 7)
    assert read_settings(run.path / "settings.toml")["env_kwargs"] == "{'length': 7, 'fault': None}"
    with pytest.warns(UserWarning, match="cannot be restored"):
        assert resume(run.path, steps=80).evaluate(1).item() == 7


@pytest.mark.parametrize(("name", "after"), [("bc", 0), ('late, "quoted"', 2), ("aux/kl", 0)])
def test_a_scalar_of_the_loss_is_a_column_everywhere(name, after, run_tiny):
    loss = partial(own.Reporting, name=name, after=after)
    run = run_tiny(loss=loss, steps=80, logger="csv")
    expected = [np.nan, np.nan if after else 0.5, 0.5, 0.5]
    np.testing.assert_equal(read_metrics(run.path / "metrics.csv")[name], expected)
    assert (run.path / "csv" / "scalars" / f"{name}.csv").read_text().split()[-1] == "80,0.5"
    figure = diagnostics(find_runs([run.path])[0])
    assert name in [panel.get_title() for panel in figure.axes]


def test_a_late_scalar_that_collides_is_named_and_the_run_saved(run_tiny, tmp_path):
    with pytest.raises(InputError, match="scalar 'step', but the run has a column"):
        run_tiny(loss=partial(own.Reporting, name="step", after=2))
    assert Checkpoints(tmp_path / "run" / "checkpoints").steps()[-1] == 60
