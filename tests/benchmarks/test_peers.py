import io
import json
from itertools import pairwise

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peers import first_run, user_loop, worker
from benchmarks.peers.products import flops_per_update
from benchmarks.peers.workload import CHUNK, DEFAULT_RUN, Size
from modularl_td3 import train
from modularl_td3.bench.harness import Report
from modularl_td3.storage.settings_file import read_settings


def network(inputs, widths):
    """Each input has its own first weights, so autograd skips the gradients that are not needed."""
    first = [torch.ones(size, widths[0], requires_grad=True) for size in inputs]
    rest = [torch.ones(*shape, requires_grad=True) for shape in pairwise(widths)]

    def forward(*values):
        hidden = sum(value @ weights for value, weights in zip(values, first, strict=True))
        for weights in rest:
            hidden = hidden @ weights
        return hidden

    return forward, first + rest


def test_the_flop_formula_agrees_with_pytorchs_counter():
    actor, actor_weights = network([5], [7, 11, 3])
    critic, critic_weights = network([5, 3], [7, 11, 1])
    state, action = torch.ones(4, 5), torch.ones(4, 3)
    with FlopCounterMode(display=False) as counter:
        for _ in range(2):
            with torch.no_grad():
                next_action = actor(state)
                critic(state, next_action) + critic(state, next_action)
            loss = (critic(state, action) + critic(state, action)).sum()
            torch.autograd.grad(loss, critic_weights)
        torch.autograd.grad(critic(state, actor(state)).sum(), actor_weights)
    assert 2 * flops_per_update(Size("", 5, 3, (7, 11), 4)) == counter.get_total_flops()


def test_a_round_counts_only_its_own_chunks(monkeypatch):
    now = [0.0]

    def spend(seconds):
        now[0] += seconds

    monkeypatch.setattr(worker.time, "perf_counter", lambda: now[0])
    questions = io.StringIO('["update", 5]\n["run", 7]\n["run", 1]\n')
    answers = io.StringIO()
    rounds = worker.Rounds(questions, answers, "cpu")
    with pytest.raises(SystemExit):
        for chunk_seconds in (100, 3, 5, 6):  # the first one compiles
            spend(chunk_seconds)
            rounds(lambda: spend(2))
    _, *timed = map(json.loads, answers.getvalue().split())
    assert timed == pytest.approx([2 / CHUNK, 4 / CHUNK, 6 / CHUNK])


def test_the_peers_get_the_work_of_our_default_run(tmp_path):
    def stop(run):
        raise SystemExit

    with pytest.raises(SystemExit):
        train("Pendulum-v1", out=tmp_path, compile=False, callback=stop)
    ours = read_settings(tmp_path / "settings.toml")
    first_run.require_same_work(ours, DEFAULT_RUN["steps"])
    with pytest.raises(worker.WorkerError, match="batch_size 64"):
        first_run.require_same_work(ours | {"batch_size": 64}, DEFAULT_RUN["steps"])


def test_first_runs_take_turns_and_are_compared_within_rounds(tmp_path, monkeypatch, capsys):
    seconds = iter([30, 10, 20, 16, 100, 60, 20, 40, 32])
    starts = []

    def run(name, device, steps, cache, log):
        starts.append(f"{name} {'warm' if any(cache.iterdir()) else 'cold'}")
        (cache / "compiled").touch()
        return next(seconds), -150.0

    monkeypatch.setattr(first_run, "_run", run)
    results = first_run.measure(first_run.ENTRANTS, "cpu", steps=1, rounds=2, logs=tmp_path)
    compiling = ["ours cold", "ours warm", "sbx cold", "sbx warm"]
    assert starts == [*compiling, "sb3 cold", *compiling]
    report = Report("example", tmp_path)
    first_run.add_results(report, results, steps=1)
    report.finish()
    summary = json.loads((tmp_path / "example.json").read_text())["summary"]
    assert [row["measured"] for row in summary] == [1.5, 0.3, 0.5, 0.625, 0.1]


@pytest.mark.parametrize("style", user_loop.STYLES)
def test_the_users_loop_does_the_same_updates_on_both_losses(style):
    names = ["torchrl-eager", "ours-eager"]
    losses = [user_loop.make_loss(name, "cpu", policy_noise=0) for name in names]

    def weights(loss):
        parts = ("actor", "qvalue", "target_actor", "target_qvalue")
        every = [getattr(loss, f"{part}_network_params").flatten_keys() for part in parts]
        learned = ("weight", "bias")  # and not the action's bounds
        return [p[key].data for p in every for key in sorted(p.keys()) if key.endswith(learned)]

    start = [weight.clone() for weight in weights(losses[0])]
    for name, loss in zip(names, losses, strict=True):
        for weight, first in zip(weights(loss), start, strict=True):
            weight.copy_(first)
        cycle = user_loop.make_cycle(name, loss, style, "cpu")
        cycle(), cycle()
    torch.testing.assert_close(weights(losses[1]), weights(losses[0]), rtol=0, atol=2e-5)
    assert not any(map(torch.equal, weights(losses[1]), start))
