"""Random convolutions and normalisations, with their gradients, against eager PyTorch."""

import random

import pytest
import torch
from torch.nn import functional as F

from tests.capture.cpu.agreement import assert_agrees, left_to_pytorch

pytestmark = pytest.mark.compiles

WIDTHS = [1, 2, 3, 7, 16, 17, 33, 51, 70]  # around the vector and tile lengths


def with_gradients(output, inputs, weights):
    gradients = torch.autograd.grad((output * weights).sum(), inputs)
    return dict(enumerate([output.detach(), *gradients]))


def convolution(choose):
    """On small whole numbers, so that any order of summation gives the same result."""
    dims = choose.choice([1, 2, 2, 2, 3])
    kernel, stride, padding = ([choose.randint(a, 3) for _ in range(dims)] for a in (1, 1, 0))
    size = [k + choose.randint(0, 18 // dims) for k in kernel]
    batch, (channels, filters) = choose.choice([1, 3, 4, 16]), choose.choices(WIDTHS, k=2)
    is_last, has_bias, act = choose.random() < 0.5, choose.random() < 0.7, choose.random() < 0.5
    shapes = [(batch, *size, channels) if is_last else (batch, channels, *size)]
    shapes += [(filters, channels, *kernel), *[(filters,)] * has_bias]

    def step(x, weight, bias=None):
        convolve = getattr(F, f"conv{dims}d")
        y = convolve(x.movedim(-1, 1) if is_last else x, weight, bias, stride, padding)
        weights = torch.arange(y.numel()).reshape(y.shape) % 5 - 2
        return with_gradients(y.relu() if act else y, [x, weight, bias][: len(shapes)], weights)

    return step, lambda: [torch.randint(-2, 3, s).float().requires_grad_() for s in shapes], 0


def normalisation(choose):
    rows, width = choose.choice([5, 16, 67]), choose.choice([*WIDTHS[3:], 128])
    kind, is_affine = choose.choice(["layer", "batch", "softmax"]), choose.random() < 0.7

    def step(x, gain, bias, weights, mean, variance):
        affine = [gain, bias] * (is_affine and kind != "softmax")
        if kind == "layer":
            y = F.layer_norm(x, [width], *affine)
        elif kind == "batch":
            y = F.batch_norm(x, mean, variance, *affine, training=True)
        else:
            y = x.log_softmax(-1)
        return with_gradients(y.tanh(), [x, *affine], weights)

    def state():
        learning = [torch.randn(s).requires_grad_() for s in [(rows, width), width, width]]
        return [*learning, torch.randn(rows, width), torch.randn(width), torch.rand(width)]

    return step, state, 1e-4


def check(make, seed):
    step, state, tolerance = make(random.Random(seed))
    assert not left_to_pytorch(step, state())
    assert_agrees(step, state, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("make", [convolution, normalisation])
@pytest.mark.parametrize("seed", range(4))
def test_a_few_agree_with_eager(make, seed, teamwork):
    check(make, seed)


@pytest.mark.slow
@pytest.mark.parametrize("make", [convolution, normalisation])
@pytest.mark.parametrize("seed", range(4, 80))
def test_many_agree_with_eager(make, seed, teamwork):
    check(make, seed)


@pytest.mark.parametrize("options", [{"groups": 2}, {"dilation": 2}])
def test_other_convolutions_are_left_to_pytorch(options):
    layer = torch.nn.Conv2d(4, 4, 3, **options)

    def step(x):
        return with_gradients(layer(x), list(layer.parameters()), 1)

    assert len(left_to_pytorch(step, [torch.randn(2, 4, 7, 7)])) == 2
    assert_agrees(step, lambda: [torch.randn(2, 4, 7, 7)])
