import time

import numpy as np
import pytest
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.ablation import LEFT_OUT
from benchmarks.tasks import SCORE_OF_ONE, score
from benchmarks.wall_time import entrant, results
from modularl_td3 import TD3CrossRecipe, train
from modularl_td3.bench.harness import Report


def test_the_score_of_td3s_published_returns_after_100_000_steps():
    returns = {"HalfCheetah": 4720, "Hopper": 310, "Walker2d": 390, "Ant": 720}
    assert score(returns) == pytest.approx((0.4464 + 0.0961 + 0.0988 + 0.1826) / 4, abs=1e-4)


def test_the_arithmetic_of_a_step_on_half_cheetah(tmp_path):
    def gigaflop(recipe):
        settings = {"steps": 4, "warmup_steps": 3, "eval_every": 0, "buffer_size": 256}
        run = train(
            "HalfCheetah-v5", recipe=recipe, compile=False, out=tmp_path / recipe, **settings
        )
        with FlopCounterMode(display=False) as counter:
            run.learner.learn(run.replay_buffer, 2)
        return counter.get_total_flops() / 2e9

    measured = [gigaflop(recipe) for recipe in ("td3", "td3-modern", "td7")]
    assert measured == pytest.approx([0.42, 0.06, 2.6], rel=0.1)
    cross = gigaflop("td3-cross") * TD3CrossRecipe.updates_per_step  # the others have one a step
    assert cross == pytest.approx(1.75 * 0.22, rel=0.1)
    assert cross < measured[0]


def test_each_ablation_learns_another_policy(tmp_path):
    def actions(name, changes):
        settings = {"recipe": "td3-cross", "steps": 40, "warmup_steps": 20, "batch_size": 16}
        settings |= {"frames_per_batch": 10, "eval_every": 0}  # an average needs two batches
        run = train("Pendulum-v1", compile=False, out=tmp_path / name, **settings | changes)
        return tuple(run.policy.predict(np.eye(3, dtype=np.float32)).flat)

    whole = actions("whole", {})
    assert actions("again", {}) == whole
    assert [name for name, changes in LEFT_OUT.items() if actions(name, changes) == whole] == []


def test_the_clock_stands_during_an_evaluation(monkeypatch):
    now = [100.0]

    def slow_policy():
        now[0] += 1000
        return lambda observations: np.zeros((len(observations), 1))

    monkeypatch.setattr(time, "time", lambda: now[0])
    task = "MountainCarContinuous-v0"
    watch = entrant.Stopwatch(task, started=100.0, seconds=12)
    step = 0
    while watch.goes_on(step, slow_policy):
        step, now[0] = step + 1, now[0] + 1
    assert watch.rows == [{"seconds": at, "step": at, "return": 0} for at in range(2, 13, 2)]


def test_the_time_to_the_best_peers_last_score(tmp_path):
    def runs(*scores):
        def run(one):
            marks = enumerate(scores, 1)
            rows = [{"seconds": 10 * at, "step": at, "return": one * s} for at, s in marks]
            return {"rows": rows, "share_of_core": 1}

        return {task: [run(one)] for task, one in SCORE_OF_ONE.items()}

    race = {
        "td3-modern": runs(0.4, 0.4, 0.4, 0.5),
        "td3-cross": runs(0.1, 0.25, 0.5, 0.6),
        "SBX-TD3": runs(0, 0.9, 0, 0.2),
        "SB3-TD3": runs(0, 0, 0.1, 0.3),
    }
    report = Report("race", tmp_path)
    results.add_results(report, race, seeds=[0])
    report.finish()
    line = "td3-cross's first evaluation above SB3-TD3's last, as a share of its time | 0.75"
    assert line in (tmp_path / "race.md").read_text()
    assert len(results.plot(race).axes) == 5
