import io
import json
from itertools import pairwise

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peers import worker
from benchmarks.peers.products import flops_per_update
from benchmarks.peers.workload import CHUNK, Size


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
