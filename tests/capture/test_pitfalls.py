"""Steps that are easy to compile wrongly. Each agrees with eager, if need be by running eagerly."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from modularl_td3.capture import Captured
from tests.capture.cpu.agreement import assert_agrees


@pytest.mark.compiles
def test_gathers_scatters_and_views_keep_their_meaning():
    def step(x, w, stack, index, pair):
        pair[0].index_add_(0, index, pair[1])
        doubled = x[:4, 0] * 2
        return {
            "gathered rows": x[index] @ w,
            "gathered layer": F.linear(x.index_select(0, index), w.T, w[0]),
            "gathered weights": torch.bmm(x[:8, None], stack[index]),
            "reshaped alias": doubled - doubled.detach().unsqueeze_(1),
            "lowest integer": x * -(2**63),
        }

    def state():
        shapes = (20, 6), (6, 5), (8, 6, 5)
        return [*map(torch.randn, shapes), torch.randint(4, (8,)), torch.randn(2, 8)]

    assert_agrees(step, state)


def checkpointed(x):
    x = x.detach().requires_grad_()
    result = checkpoint(lambda y: F.dropout(y, 0.5).sin(), x, use_reentrant=False)
    return torch.autograd.grad(result.sum(), x)[0]


def seeded(x):
    torch.manual_seed(7)
    return x + torch.rand(8)


def forked(x):
    with torch.random.fork_rng():
        return x + torch.rand(8)


UNTRACEABLE = {
    "tensor of tensors": lambda x: torch.tensor([x[0], 2 * x[1]]),
    "nested lists": lambda x: x.new_tensor([[x[0].cos()], [1.0]]),
    "legacy constructor": lambda x: torch.Tensor([x[0], x[1]]),
    "split at a tensor": lambda x: x.tensor_split((x[:1] > 0).long() + 1)[0].sum(),
    "dlpack": lambda x: torch.from_dlpack(2 * x) + 1,
    "checkpoint": checkpointed,
    "seeding": seeded,
    "fork": forked,
    "own generator": lambda x: x + torch.rand(8, generator=torch.Generator().manual_seed(0)),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_a_graph_would_freeze_runs_eagerly(name, no_compiler):
    def results(step):
        torch.manual_seed(0)
        return [step(sign * torch.rand(8)) for sign in (1, -1, 1)]

    with pytest.warns(UserWarning, match="runs eagerly"):
        found = results(Captured(UNTRACEABLE[name], name="step"))
    assert_close(found, results(UNTRACEABLE[name]))


def test_writes_that_a_graph_would_lose_run_eagerly(no_compiler):
    mixed = TensorDict(position=torch.zeros(2), steps=torch.zeros(2).long()).consolidate()
    array, own = np.zeros(2), torch.zeros(2)
    for step, arguments in (
        (lambda: mixed["position"].add_(1) + mixed["steps"].add_(1), ()),
        (lambda: 2 * torch.from_numpy(array).add_(1), ()),
        (lambda same: own.add_(1) + same, (own,)),
    ):
        captured = Captured(step, name="step")
        with pytest.warns(UserWarning, match="runs eagerly"):
            assert [captured(*arguments)[0].item() for _ in range(3)] == [2, 4, 6]
