import pytest
import torch
from torch.testing import assert_close
from torchrl.objectives import DDPGLoss

from modularl_td3 import Architecture, Learner, TD3Loss, make_actor, make_critic, make_env
from modularl_td3.modules.normalizer import RunningNormalizer


def test_keeps_the_moments_of_everything_seen():
    normalizer = RunningNormalizer(2)
    batches = [100 + 9 * torch.rand(*shape, 2) for shape in [(), (0,), (1,), (50,), (4, 7)]]
    for batch in batches:
        output = normalizer(batch)
    rows = torch.cat([batch.reshape(-1, 2) for batch in batches]).double()
    mean, deviation = rows.mean(0).float(), rows.std(0, correction=0).float()
    assert_close(normalizer.count, torch.tensor(80))
    assert_close(normalizer.mean, mean)
    assert_close(normalizer.variance, deviation**2, rtol=1e-4, atol=0)
    assert_close(output, (batches[-1] - mean) / (deviation + 1e-5 * mean), rtol=0, atol=1e-4)


def test_eval_mode_learns_nothing():
    normalizer = RunningNormalizer(1).eval()
    assert_close(normalizer(torch.tensor([[2.0]])), torch.tensor([[2.0]]))
    assert normalizer.count == 0


def test_a_single_row_becomes_zero():
    assert RunningNormalizer(2)(torch.tensor([[5.0, -1.0]])).tolist() == [[0, 0]]


def test_a_second_pass_before_backward_leaves_the_gradient_right():
    normalizer = RunningNormalizer(1)
    inputs = torch.tensor([[-2.0], [2.0]], requires_grad=True)
    output = normalizer(inputs)
    normalizer(torch.randn(5, 1))
    output.sum().backward()
    assert_close(inputs.grad, torch.full((2, 1), 0.5))


@pytest.mark.parametrize("unit", [1e-12, 1e-4, 1e6])
def test_the_unit_of_a_feature_does_not_matter(unit):
    rows, normalizer = torch.tensor([[1.0, 1.0], [5.0, 5.0]]), RunningNormalizer(2)
    for _ in range(3):
        output = normalizer(rows * torch.tensor([1, unit]))
    assert_close(output, torch.tensor([[-1.0, -1.0], [1.0, 1.0]]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("constant", [0.0, 0.1, -9.81e7])
def test_a_constant_feature_is_harmless_even_when_it_moves_at_last(constant):
    normalizer = RunningNormalizer(1)
    for size in (3, 100, 7):
        assert normalizer(torch.full((size, 1), constant)).abs().max() < 0.05
    assert normalizer.eval()(torch.tensor([1e9])).item() == 0


@pytest.mark.parametrize("holder", ["network", "loss", "learner"])
def test_weights_of_version_1_keep_their_formula(holder):
    architecture = Architecture.from_env(make_env("Pendulum-v1"), normalize=True, hidden_sizes=(4,))
    actor, critic = make_actor(architecture), make_critic(architecture)
    if holder == "learner":
        part = Learner(DDPGLoss(actor, critic))
    else:
        part = actor if holder == "network" else TD3Loss(actor, critic, bounds=(-2, 2))
    state = part.state_dict()
    tensors = state.get("modules", state)
    for key in [key for key in tensors if key.endswith(("deviation_floor", "limit"))]:
        del tensors[key]
    part.load_state_dict(state)
    standard = actor.module.encoder.eval()(torch.full((3,), 20.2))
    assert_close(standard, torch.full((3,), 20.0))  # 20.2 / (1 + 0.01), beyond the limit


@pytest.mark.parametrize(("constant", "later"), [(0, 1e-9), (0, 5), (293.15, 293.16)])
def test_a_feature_that_never_moved_gives_0_when_it_does(constant, later):
    normalizer = RunningNormalizer(2)
    for _ in range(3):
        normalizer(torch.tensor([[constant, -1.0], [constant, 1.0]] * 99))
    assert normalizer.eval()(torch.tensor([later, 1.0])).tolist() == pytest.approx([0, 1])


def test_a_feature_that_mostly_rests_is_divided_by_the_size_of_its_moves():
    """Mean 1, variance 9 and mean distance 1.8: the spread is sqrt(2 / pi) * 9 / 1.8, and not 3."""
    output = RunningNormalizer(1)(torch.tensor([[0.0]] * 9 + [[10.0]]))
    assert output[-1].item() == pytest.approx(9 / 3.98942, rel=1e-4)
