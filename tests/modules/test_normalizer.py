import torch
from torch.testing import assert_close

from modularl_td3.modules.normalizer import RunningNormalizer


def test_keeps_the_moments_of_everything_seen():
    normalizer = RunningNormalizer(2)
    batches = [100 + 3 * torch.randn(*shape, 2) for shape in [(), (0,), (1,), (50,), (4, 7)]]
    for batch in batches:
        output = normalizer(batch)
    rows = torch.cat([batch.reshape(-1, 2) for batch in batches]).double()
    mean, deviation = rows.mean(0).float(), rows.std(0, correction=0).float()
    assert_close(normalizer.count, torch.tensor(80))
    assert_close(normalizer.mean, mean)
    assert_close(normalizer.variance, deviation**2, rtol=1e-4, atol=0)
    assert_close(output, (batches[-1] - mean) / (deviation + 0.01), rtol=0, atol=1e-4)


def test_eval_mode_learns_nothing():
    normalizer = RunningNormalizer(1).eval()
    assert_close(normalizer(torch.tensor([[2.02]])), torch.tensor([[2.0]]))
    assert normalizer.count == 0


def test_a_single_row_becomes_zero():
    assert RunningNormalizer(2)(torch.tensor([[5.0, -1.0]])).tolist() == [[0, 0]]


def test_a_second_pass_before_backward_leaves_the_gradient_right():
    normalizer = RunningNormalizer(1)
    inputs = torch.tensor([[-1.99], [1.99]], requires_grad=True)
    output = normalizer(inputs)
    normalizer(torch.randn(5, 1))
    output.sum().backward()
    assert_close(inputs.grad, torch.full((2, 1), 0.5))
