import csv
import html
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

from modularl_td3.cli import main
from modularl_td3.errors import InputError
from modularl_td3.reports import plots
from modularl_td3.reports.report import report
from modularl_td3.reports.run_groups import find_runs, group_runs
from modularl_td3.reports.statistics import chance_of_beating
from modularl_td3.reports.summary import summarise
from tests.reports.table import drawn, rows

ODD_NAMES = ["a:fire:b", "$_$", "[bold]x[/]", "=1+1", "-x", "_τ|*a* <b>`c`&amp;\\", 'a,"b"']


def table(path="table.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def labels(*paths, given=()):
    return [(group.label, len(group.runs)) for group in group_runs(find_runs(paths, given))]


@pytest.fixture
def two_groups(add_run):
    for seed, (slow, fast) in enumerate([(1, 2), (3, 4), (5, 6)]):
        add_run([100, 0, slow], seed=seed, tau=0.005)
        add_run([-100, 10, fast], seed=seed, tau=0.01)


def test_the_chance_of_beating_and_the_best_run(two_groups, capsys):
    assert main(["report", "runs", "--table", "table.csv"]) == 0
    text = capsys.readouterr().out
    # 2, 4, 6 win 6 of their 9 pairs with 1, 3, 5, and 14 of 20 splits are as lopsided.
    assert "td3 tau=0.01 beats td3 tau=0.005 with probability 0.67 (p = 0.7)" in text
    assert "Best run, with 6: runs/5\n" in text
    slow, fast = table()
    assert (slow["iqm"], slow["low"], slow["high"], slow["baseline"]) == ("3.0", "1.0", "5.0", "")
    assert (fast["baseline"], float(fast["beats_baseline"])) == ("td3 tau=0.005", 6 / 9)
    assert (slow["best_run"], fast["best_run"], fast["seeds"]) == ("runs/4", "runs/5", "3")


@pytest.mark.parametrize(
    ("scores", "others", "p_value"),
    [
        ([1, 1, 1], [0, 0, 0], 2 / 20),  # one of 20 splits has all the ones on this side
        ([1, 2, 3], [9, 9, 9], 2 / 20),
        ([0] * 9, [1], 2 / 10),
        ([1, 1, 1, 1, 0], [1, 0, 0, 0, 0], 2 * (25 + 1) / 252),  # four of the five ones, or all
        ([7] * 30, [7] * 30, 1),
    ],
)
def test_equal_scores_do_not_overstate_a_difference(scores, others, p_value):
    assert chance_of_beating(np.array(scores), np.array(others))[1] == pytest.approx(p_value)


def test_another_baseline_and_lower_is_better(two_groups, capsys):
    report("runs", baseline="tau=0.01", lowest=True)
    text = capsys.readouterr().out
    assert "td3 tau=0.005 beats td3 tau=0.01 with probability 0.67" in text
    assert "Best run, with 1: runs/0\n" in text


def test_ties_count_half(add_run):
    for seed in 0, 1:
        add_run([1], seed=seed), add_run([1], seed=seed, lr=0.2)
    _, row = summarise(group_runs(find_runs(["runs"])), None, False)
    assert (row.beats_baseline, row.p_value) == (0.5, 1)


def test_the_mean_of_the_last_values(two_groups, capsys):
    assert [row.iqm for row in summarise(group_runs(find_runs(["runs"]), last=2), None, False)] == [
        (0 + 3) / 2,
        (10 + 4) / 2,
    ]
    report("runs", last=4)
    text = capsys.readouterr().out
    assert "runs/0 has only 3 of the 4 values" in text and "Best run, with 35.0: runs/4" in text


@pytest.mark.parametrize(("x", "last"), [("step", 1), ("step", 3), ("seconds", 2)])
def test_the_band_ends_in_the_interval_of_the_table(add_run, x, last):
    rng = np.random.default_rng(0)
    for seed in range(11):
        add_run(rng.normal(-700, 100, size=4 + seed % 3), seed=seed % 10, pace=1 + seed)
    groups = group_runs(find_runs(["runs"]), last=last)
    [row], [panel] = summarise(groups, None, False), plots.learning_curves(groups, x).axes
    end, middle = panel.lines[0].get_xydata()[-1]
    band = [y for place, y in panel.collections[0].get_paths()[0].vertices if place == end]
    assert (min(band), middle, max(band)) == pytest.approx((row.low, row.iqm, row.high), abs=1e-9)


def test_wall_time_as_the_x_axis(add_run):
    add_run([0, 10], pace=2), add_run([0, 40], seed=1, pace=4)
    [panel] = plots.learning_curves(group_runs(find_runs(["runs"])), "seconds").axes
    assert panel.lines[0].get_xydata().tolist() == [[4, 5], [8, 25]]
    assert "seconds" in panel.get_xlabel()


def test_evaluation_and_training_returns_are_never_pooled(add_run):
    add_run([0, 10]), add_run([0, 500], column="episode_return", seed=1)
    groups = group_runs(find_runs(["runs"]))
    found = [(row.metric, row.iqm, row.baseline) for row in summarise(groups, None, False)]
    assert found == [("eval_return", 10, None), ("episode_return", 500, None)]
    panels = plots.learning_curves(groups).axes
    assert [panel.get_ylabel() for panel in panels] == ["eval_return", "episode_return"]


@pytest.mark.parametrize("metric", ["eval_success_rate", "info/$_$"])
def test_any_metric(add_run, capsys, metric):
    add_run([0, 0.25], metric), add_run([0, 0.75], metric, seed=1), add_run([1, 1], seed=2)
    picture = drawn("runs", "curves.svg", metric=metric)
    text = capsys.readouterr().out
    assert rows(text) == [f"Task-v0 td3 2 0.5 [0.25, 0.75] {metric}"]
    assert f"runs/2 has no {metric} and is left out" in text
    assert metric in picture


def test_labels_keep_apart_what_the_settings_cannot(add_run):
    add_run([1], folder="old"), add_run([1], folder="more", seed=1)
    add_run([1], folder="new"), add_run([1], folder="new", recipe="ddpg")
    assert labels("old", "new", "more", given=["before", "after", "before"]) == [
        ("before", 2),
        ("after recipe=ddpg", 1),
        ("after recipe=td3", 1),
    ]


def test_names_show_what_is_off_and_are_in_the_order_of_their_numbers(add_run):
    for history in 128, 0, 64:
        add_run([1], history=history)
    assert [name for name, _ in labels("runs")] == [f"td3 history={n}" for n in (0, 64, 128)]


def test_a_run_that_reached_its_return_is_finished(add_run):
    add_run([5], stop_at_return=5), add_run([4], stop_at_return=5, seed=1)
    assert [run.finished for run in find_runs(["runs"])] == [True, False]


def test_runs_on_a_dataset_have_no_env_and_no_return(add_run, capsys):
    offline = {"column": "held_out_loss", "env": None, "dataset": "logs/Task.npz"}
    assert "held_out_loss" in drawn(add_run([3, 2], **offline), "one.svg")
    add_run([3, 4], seed=1, **offline)
    with pytest.raises(InputError, match=r"any environment.* one of .*held_out_loss"):
        report("runs")
    report("runs", metric="held_out_loss", lowest=True)
    assert rows(capsys.readouterr().out) == ["Task.npz td3 2 3 [2, 4] held_out_loss"]


def test_one_damaged_run_does_not_stop_the_report(add_run, capsys):
    add_run([0, 10])
    (add_run([0, 20], seed=1) / "metrics.csv").write_text("step,eval_return\n100,oops\n")
    (add_run([0, 30], seed=2) / "settings.toml").write_text("[")
    with pytest.warns(UserWarning, match="A run is left out") as caught:
        report("runs")
    assert "row 2" in str(caught[0].message) and "not valid TOML" in str(caught[1].message)
    assert rows(capsys.readouterr().out) == ["Task-v0 td3 1 10.0 none: one seed eval_return"]


def test_text_stays_text(add_run, capsys):
    names = [*ODD_NAMES, "red\x1b[31m\n"]
    shown = [*ODD_NAMES, r"red\x1b[31m\n"]
    folders = [add_run([1, 2], folder=f"runs{index}") for index in range(len(names))]
    picture = drawn(folders, "curves.svg", labels=names, table="table.csv")
    assert [row.split(" 1 2 ")[0] for row in rows(capsys.readouterr().out)] == [
        f"Task-v0 {name}" for name in shown
    ]
    assert all(f"{name} (n=1)" in html.unescape(picture) for name in shown)
    assert [row["group"] for row in table()] == [f"'{n}" if n[0] in "=-" else n for n in shown]

    report(folders, labels=names, table="table.md")
    page = MarkdownIt("commonmark").enable("table").render(Path("table.md").read_text())
    for name in shown:
        assert f"<td>{html.escape(name).replace('&#x27;', chr(39))}</td>" in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "eval_retrun"}, "Did you mean 'eval_return'"),
        ({"labels": ["a", "b"]}, "each of the 1 folders"),
        ({"last": 0}, "above 0"),
        ({"last": 1.5}, "whole number"),
        ({"x": "hours"}, "steps or seconds"),
        ({"table": "table.xlsx"}, "must end in"),
        ({"table": "runs/0/metrics.csv"}, "holds a run's metrics"),
        ({"baseline": "tau=1"}, "the groups are 'td3 tau=0.005', 'td3 tau=0.01'"),
        ({"baseline": "td3"}, "Give one of those in full"),
        ({"folders": ["runs", "runs/0"], "labels": ["a", "b"]}, "labelled both"),
    ],
)
def test_bad_options(two_groups, options, message):
    with pytest.raises(InputError, match=message):
        report(**{"folders": "runs"} | options)
    assert not Path("report.png").exists()
