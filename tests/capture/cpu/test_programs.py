"""Random programs of views, broadcasts and aliased writes, against eager PyTorch.

They hold small whole numbers, so that any order of summation gives the same result.
"""

import random

import pytest
import torch

from modularl_td3.capture import Captured
from tests.capture.cpu.agreement import assert_agrees

pytestmark = [pytest.mark.compiles, pytest.mark.usefixtures("teamwork")]

SHAPES = [(12, 12), (12, 12), (2, 12, 12), (12,), (12, 1), (144,), ()]
BINARY = [torch.add, torch.sub, torch.maximum, lambda a, b: torch.where(a > b, a, -b)]


def some_view(choose, x):
    if not x.ndim:
        return x
    dim = choose.randrange(x.ndim)
    size = x.shape[dim]
    options = [
        lambda: x,
        lambda: x.transpose(dim, -1),
        lambda: x.select(dim, choose.randrange(size)),
        lambda: x.narrow(dim, choose.randint(0, size // 2), (size + 1) // 2),
        lambda: x.movedim(dim, 0)[choose.randrange(min(2, size)) :: 2],
        lambda: x.reshape(-1),
        lambda: x.reshape(-1, 12) if x.numel() % 12 == 0 else x.unsqueeze(dim),
        lambda: x.diagonal() if x.ndim > 1 else x,
    ]
    return choose.choice(options)()


def partner(choose, values, x):
    """Another value that broadcasts to `x`."""
    for _ in range(30):
        y = some_view(choose, choose.choice(values))
        sizes = zip(reversed(x.shape), reversed(y.shape), strict=False)
        if y.ndim <= x.ndim and all(m in (1, n) for n, m in sizes) and (y.ndim or not x.ndim):
            return y
    return values[len(SHAPES) - 1]


def program(seed, *state):
    choose = random.Random(seed)
    values = list(state)
    for _ in range(40):
        x = some_view(choose, choose.choice(values[-6:] if choose.random() < 0.6 else values))
        y, kind = partner(choose, values, x), choose.randrange(10)
        if kind < 3:
            values.append(choose.choice(BINARY)(x, y).clamp(-9, 9))
        elif kind < 6:
            shared = x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()
            choose.choice([x.add_, x.copy_, x.sub_])(y.clone() if shared else y).clamp_(-9, 9)
        elif kind == 6 and x.ndim:
            values.append(choose.choice([x.sum, x.amax])(choose.randrange(x.ndim)).clamp(-9, 9))
        elif kind == 7 and x.ndim > 1 and x.numel() < 300:
            product = x @ x.mT + choose.choice([0, x[..., 0].unsqueeze(-2)])
            values.append(choose.choice([product.relu, product.clone])().clamp(-9, 9))
        elif kind == 8 and x.ndim and x.numel() < 300:
            values.append(torch.cat([x, y.expand_as(x)], choose.randrange(x.ndim)))
        else:
            values.append(choose.choice([x.clone, x.neg, lambda x=x: x.long().float()])())
    return {(seed, n): value.clone() for n, value in enumerate(choose.sample(values, 4))}


def check(seed):
    assert_agrees(
        lambda *state: program(seed, *state),
        lambda: [torch.randint(-9, 10, shape).float() for shape in SHAPES],
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_agrees_with_eager(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12, 300))
def test_many_random_programs_agree_with_eager(seed):
    check(seed)


def test_a_history_shifts_in_place():
    def step(history, new):
        history[:, :-1] = history[:, 1:].clone()
        history[:, -1] = new
        history.copy_(history.T.clone())
        return {}

    assert_agrees(step, lambda: [torch.randn(20, 20), torch.randn(20)])


@pytest.mark.filterwarnings("error::UserWarning")
def test_state_is_followed_when_its_memory_moves():
    state = torch.zeros(100)
    step = Captured(lambda: state.add_(1).sum(), name="step")
    step()
    state.share_memory_()
    assert step() == 200
    assert state.tolist() == [2] * 100


def test_separate_tensors_on_one_array_are_not_reordered():
    array = torch.zeros(8).numpy()
    whole, part = torch.from_numpy(array), torch.from_numpy(array[2:])
    step = Captured(lambda: (whole.add_(1), part * 2)[1], name="step")
    with pytest.warns(UserWarning, match="two separate tensors share"):
        assert step().tolist() == [2] * 6


def test_a_result_on_another_device_stays_there():
    with pytest.warns(UserWarning, match="from the CPU to meta"):
        assert Captured(lambda x: x.to("meta"), name="step")(torch.ones(2)).is_meta


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_default_device_does_not_matter():
    x = torch.tensor([[1.0, 3.0, 2.0]])
    with torch.device("meta"):
        result = Captured(lambda x: x.argmax(1), name="step")(x)
    assert result.tolist() == [1]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")]
)
def test_a_step_compiles_in_any_mode(mode):
    network = torch.nn.Sequential(torch.nn.Linear(3, 20), torch.nn.LayerNorm(20), torch.nn.Tanh())
    step = Captured(network, name="step")
    with mode():
        for x in torch.randn(2, 5, 3):
            torch.testing.assert_close(step(x), network(x))


@pytest.mark.filterwarnings("error::UserWarning")
def test_arguments_may_have_any_strides_and_results_are_fresh():
    step = Captured(lambda batch: batch["x"] * 2, name="step")
    x = torch.arange(6.0).reshape(2, 3).requires_grad_()
    with step.repeating():
        first = step({"unused": x, "x": x.T})
        second = step({"unused": x, "x": x.reshape(3, 2)})
    assert (first.tolist(), second.tolist()) == (
        [[0, 6], [2, 8], [4, 10]],
        [[0, 2], [4, 6], [8, 10]],
    )
    assert not second.requires_grad


@pytest.mark.filterwarnings("error::UserWarning")
def test_any_number_of_threads_gives_the_same_bits():
    def step(x, weight, index):
        hidden = (x @ weight).tanh()
        flat = hidden.flatten()[1:].sin().exp()
        return {0: hidden.T @ x, 1: hidden.sum(0), 2: flat, 3: flat.sum(), 4: hidden[index]}

    arguments = torch.randn(1001, 70), torch.randn(70, 131), torch.randint(1001, (500,))
    captured, before, results = Captured(step, name="step"), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results.append(captured(*arguments))
        with pytest.raises(IndexError):
            captured(*arguments[:2], torch.full((500,), 2**40))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[0], step(*arguments), rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
