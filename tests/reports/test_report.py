import re
from pathlib import Path

import numpy as np
import pytest

from modularl_td3 import train
from modularl_td3.errors import InputError
from modularl_td3.reports import plots
from modularl_td3.reports.report import report
from modularl_td3.reports.run_groups import find_runs, group_runs
from modularl_td3.reports.statistics import bootstrap_interval
from modularl_td3.storage.metrics_file import MetricsFile
from modularl_td3.storage.settings_file import read_settings
from tests.recipes.runs import ROOT
from tests.reports.table import drawn, rows


def test_seeds_are_pooled_into_an_interquartile_mean(add_run, capsys):
    for seed, final in enumerate([-500, 20, 40, 1000]):
        path = add_run([0, final], seed=seed, eval_every=seed, compile=bool(seed))
    frame = report(["runs", path], "report.png")  # the run given twice counts once
    text = capsys.readouterr().out
    assert re.fullmatch(r"Task-v0 td3 4 30\.0 \[-500\.0, 1000\.0\] eval_return", *rows(text))
    assert "fewer than 5 seeds" in text
    assert Path("report.png").read_bytes().startswith(b"\x89PNG")
    assert frame[["seed", "score"]].to_numpy().tolist() == [[0, -500], [1, 20], [2, 40], [3, 1000]]


def test_the_table_is_honest_about_thin_evidence(add_run, capsys):
    add_run([0, 10]), add_run([0, 30]), add_run([], seed=1)
    add_run([50], column="episode_return", lr=0.2)
    report("runs", "curves.svg")
    text = capsys.readouterr().out
    assert rows(text) == [
        "Task-v0 td3 lr=0.1 1 20.0 none: one seed eval_return",
        "Task-v0 td3 lr=0.2 1 50.0 none: one seed episode_return, 1 unfinished",
    ]
    assert "runs/0, runs/1 repeat seed 0" in text
    assert "runs/2 has no return yet" in text
    assert "runs/3 is unfinished, at step 100 of 200" in text


def test_labels_show_what_differs_on_one_environment(add_run):
    add_run([1], hidden_sizes=[8, 8]), add_run([1], hidden_sizes=[4], history=3)
    add_run([1], recipe="ppo", epochs=4), add_run([1], env="Other-v0", lr=0.5)
    assert [(group.env, group.label) for group in group_runs(find_runs(["runs"]))] == [
        ("Other-v0", "td3"),
        ("Task-v0", "ppo"),
        ("Task-v0", "td3 hidden_sizes=[4] history=3"),
        ("Task-v0", "td3 hidden_sizes=[8,8]"),
    ]


def test_a_users_parts_and_env_kwargs_group_and_label(add_run):
    add_run([1]), add_run([1], seed=1, env_kwargs={})
    add_run([1], env_kwargs={"g": 3, "m": "a"}), add_run([1], seed=1, env_kwargs={"m": "a", "g": 3})
    add_run([1], env_kwargs={"g": 4, "m": "a"})
    add_run([1], env="Other-v0", actor="nets:wide", loss="redq:REDQ")
    assert [(group.label, len(group.runs)) for group in group_runs(find_runs(["runs"]))] == [
        ("td3 actor=nets:wide loss=redq:REDQ", 1),
        ("td3", 2),
        ("td3 env_kwargs.g=3 env_kwargs.m=a", 2),
        ("td3 env_kwargs.g=4 env_kwargs.m=a", 1),
    ]


def test_a_run_that_lacks_newer_settings_is_pooled_with_those_that_act_alike(add_run):
    add_run([1]), add_run([1], seed=1, activation="relu", layer_norm=False, hindsight=0)
    add_run([1], activation="tanh", layer_norm=False)
    groups = group_runs(find_runs(["runs"]))
    assert [(g.label, len(g.runs)) for g in groups] == [("td3", 2), ("td3 activation=tanh", 1)]


@pytest.mark.parametrize("recipe", ["td3", "dqn", "ppo-transformer"])
def test_a_stored_run_is_pooled_with_the_same_run_of_today(tmp_path, recipe):
    stored = ROOT / "tests/stored_runs/v1" / recipe
    train(**read_settings(stored / "settings.toml") | {"flat_images": False}, out=tmp_path)
    assert [group.label for group in group_runs(find_runs([stored, tmp_path]))] == [recipe]


def test_flat_images_count_where_there_are_images():
    (run,) = find_runs([ROOT / "tests/stored_runs/v1/flat-images"])
    assert run.settings["flat_images"]


@pytest.mark.parametrize("name", ["image_shift", "actor_lr", "stop_at_return"])
def test_a_zero_is_not_pooled_with_a_setting_that_was_left_out(name, add_run):
    add_run([1]), add_run([1], seed=1, **{name: 0})
    assert [group.label for group in group_runs(find_runs(["runs"]))] == ["td3", f"td3 {name}=0"]


def test_names_leave_out_what_the_recipes_imply(add_run):
    add_run([1], tau=0.005, n_steps=1), add_run([1], recipe="td3-modern", tau=0.01, n_steps=5)
    labels = [group.label for group in group_runs(find_runs(["runs"]))]
    assert labels == ["td3 n_steps=1", "td3-modern n_steps=5"]


def test_minari_data_sets_of_one_name_are_no_rivals(add_run):
    ids = ["mujoco/ant/expert-v0", "mujoco/hopper/expert-v0"]
    for dataset in *ids, "/logs/plant.csv":
        add_run([1], env=None, dataset=dataset)
    assert [group.env for group in group_runs(find_runs(["runs"]))] == [*ids, "plant.csv"]


@pytest.mark.parametrize("unnamed", [{"env": "<plant:<lambda>>"}, {"env_kwargs": "<masses>"}])
def test_runs_with_something_unrecorded_are_pooled_only_if_asked(unnamed, add_run, capsys):
    add_run([1], **unnamed), add_run([1], seed=1, **unnamed)
    report("runs", "both.svg")
    assert capsys.readouterr().out.count("one seed  eval_return") == 2
    report("runs", "both.svg", ignore=list(unnamed))
    assert "none: one seed" not in capsys.readouterr().out


def test_names_are_drawn_as_typed(add_run):
    name = 'cost, "$_$"'
    path = add_run([1, 2], recipe="_own:Recipe", env_kwargs={"unit": "$_$"})
    MetricsFile(path / "metrics.csv").append({"step": 300, name: 0.5})
    assert name in drawn(path, "one.svg")
    add_run([1, 2])
    assert "_own:Recipe env_kwargs.unit=$_$" in drawn("runs", "both.svg")


def test_the_interval_agrees_with_a_plain_bootstrap_and_repeats():
    rng = np.random.default_rng(1)
    samples = rng.normal(size=12)
    means = np.sort(rng.choice(samples, (50_000, 12)))[:, 3:9].mean(axis=1)
    interval = bootstrap_interval(samples)
    np.testing.assert_allclose(interval, np.percentile(means, [2.5, 97.5]), atol=0.02)
    assert (interval == bootstrap_interval(samples)).all()


def test_a_run_that_has_ended_keeps_its_last_value_in_the_curves(add_run):
    add_run([0, 10, 50]), add_run([2, 30], seed=1), add_run([1], env="Other-v0")
    other, task = plots.learning_curves(group_runs(find_runs(["runs"]))).axes
    assert (other.get_title(), task.get_title()) == ("Other-v0", "Task-v0")
    assert task.lines[0].get_xydata().tolist() == [[100, 1], [200, 20], [300, 40]]
    band = {tuple(corner) for corner in task.collections[0].get_paths()[0].vertices}
    assert band == {(100, 0), (100, 2), (200, 10), (200, 30), (300, 30), (300, 50)}


def test_one_run_gets_a_panel_for_each_column_with_values(add_run):
    picture = drawn(add_run([1, 2]), "run.svg")
    assert "loss_actor" in picture and "eval_return" in picture
    assert "entropy" not in picture


@pytest.mark.parametrize(
    ("folder", "out", "message"),
    [
        ("missing", None, "not a folder"),
        ("empty", None, "holds no run"),
        ("runs", None, "no return yet"),
        ("runs", "report.txt", "must end in"),
        ("runs", "missing/report.png", "does not exist"),
    ],
)
def test_bad_input(add_run, tmp_path, folder, out, message):
    add_run([])
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match=message):
        report(folder, out)


def test_the_limits_of_a_run_can_be_ignored(add_run):
    add_run([1], steps=10**6), add_run([1], seed=1, steps=1, stop_at_return=5)
    assert report("runs", "both.svg", ignore=["steps", "stop_at_return"]).finished.sum() == 1
