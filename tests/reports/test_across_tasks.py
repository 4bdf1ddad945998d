"""Statistics over several tasks, and the sweep that feeds them."""

import numpy as np
import pytest

from modularl_td3 import InputError, report, sweep
from modularl_td3.cli import main
from modularl_td3.reports import statistics
from tests.recipes.runs import TINY_REPLAY
from tests.reports.table import drawn

RANDOM = np.random.default_rng(7)
OURS, THEIRS = RANDOM.gamma(4, 0.2, (7, 3)).round(2), RANDOM.gamma(4, 0.15, (6, 3)).round(2)


def test_the_numbers_are_rliables():
    """From rliable 1.2.0 on these [runs, tasks]. Its intervals have their own random draws."""
    iqm, *interval = statistics.pooled_interquartile_mean([*OURS.T])
    assert iqm == pytest.approx(0.66909091) and interval == pytest.approx([0.5536, 0.74], abs=0.01)
    chance, *interval = statistics.probability_of_improvement([*OURS.T], [*THEIRS.T])
    assert chance == pytest.approx(5 / 9) and interval == pytest.approx([0.357, 0.742], abs=0.01)
    shares, band = statistics.performance_profile([*OURS.T], np.array([0.5, 0.8, 1.2]))
    np.testing.assert_allclose(shares, [0.71428571, 0.0952381, 0], atol=1e-7)
    np.testing.assert_allclose(band, [[0.52380952, 0, 0], [0.9047619, 0.19047619, 0]], atol=1e-7)


def test_a_task_with_more_seeds_weighs_no_more():
    assert statistics.pooled_interquartile_mean([np.zeros(10), np.ones(2)])[0] == pytest.approx(0.5)


@pytest.fixture
def two_tasks(add_run):
    for env, lr, scores in ("A-v0", 0.1, (10, 20, 30, 40)), ("B-v0", 0.5, (-9, -7, -8, -1)):
        for index, score in enumerate(scores):
            add_run([0, score], env=env, lr=lr, seed=index % 2, tau=(0.01, 0.02)[index // 2])


def test_methods_keep_their_names_where_a_task_has_settings_of_its_own(two_tasks, capsys):
    frame = report("runs", reference={"A-v0": 100, "B-v0": (-10, 0)})
    assert frame.normalised.tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.1, 0.3, 0.2, 0.9])
    assert frame.tau.tolist() == [0.01, 0.01, 0.02, 0.02] * 2
    slow, quick = frame.attrs["summary"][-2:]
    assert (slow["group"], quick["group"]) == ("td3 tau=0.01", "td3 tau=0.02")
    assert (slow["iqm"], quick["iqm"]) == pytest.approx((0.15, 0.35))
    assert quick["beats_baseline"] == (1 + 3 / 4) / 2
    assert "td3 tau=0.02 beats td3 tau=0.01 with probability 0.88 [" in capsys.readouterr().out


@pytest.mark.parametrize("lowest", [False, True])
def test_without_a_reference_the_best_seed_is_1(two_tasks, lowest):
    expected = np.array([0, 1 / 3, 2 / 3, 1, 0, 1 / 4, 1 / 8, 1])
    found = report("runs", lowest=lowest).normalised
    assert found.tolist() == pytest.approx(1 - expected if lowest else expected)


def test_the_command_draws_a_profile_and_names_a_method_that_lacks_a_task(
    two_tasks, add_run, capsys
):
    add_run([0, 5], env="A-v0", recipe="ddpg")
    assert main(["report", "runs", "--reference", "A-v0=100", "B-v0=-10,0", "--table", "t.md"]) == 0
    text = capsys.readouterr().out
    assert text.count("\nall 2 tasks") == 2
    assert "ddpg has no run on B-v0" in text
    assert "Performance profile" in drawn("runs", "curves.svg")


@pytest.mark.parametrize(
    ("reference", "message"),
    [({"A-v0": 1}, "no score for B-v0"), ({"A-v0": 1, "B-v0": -150}, "above 0, or a pair")],
)
def test_a_reference_that_would_turn_the_order_round_is_refused(two_tasks, reference, message):
    with pytest.raises(InputError, match=message):
        report("runs", reference=reference)


def test_one_sweep_covers_several_envs(empty_folder, cut_down):
    envs = ["Pendulum-v1", "MountainCarContinuous-v0"]
    sweep(envs, seeds=[0], out="runs", **TINY_REPLAY | {"steps": 40, "eval_every": 40})
    assert main(["sweep", *envs, "--seeds", "0", "--steps", "40", "--out", "more"]) == 0
    for folder in "runs", "more":
        assert sorted(report(folder).env) == sorted(envs)
