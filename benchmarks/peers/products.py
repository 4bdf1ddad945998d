"""The matrix products that an update needs, and the rate at which this machine can do them."""

from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from benchmarks.peers.workload import POLICY_DELAY, Size
from modularl_td3.bench.harness import cores, seconds_per_call


def flops_per_update(size: Size) -> float:
    """Count only what TD3 needs, averaged over the policy delay.

    A forward pass, the weights' gradients and the inputs' gradients each cost one multiply-add
    per weight and row. Nothing needs the gradient of an observation or of a stored action.
    """
    actor = _weights(size.observations, *size.hidden_sizes, size.actions)
    critic = _weights(size.observations + size.actions, *size.hidden_sizes, 1)
    from_observations = size.observations * size.hidden_sizes[0]
    from_actions = size.actions * size.hidden_sizes[0]

    target = actor + 2 * critic
    critic_step = 2 * (3 * critic - from_observations - from_actions)
    # The actor's loss passes through one critic, whose weights need no gradient.
    actor_step = (3 * actor - from_observations) + (2 * critic - from_observations)
    return 2 * size.batch_size * (target + critic_step + actor_step / POLICY_DELAY)


def _weights(*widths: int) -> int:
    return sum(inputs * outputs for inputs, outputs in pairwise(widths))


def best_rate(device: str, *, seconds: float) -> float:
    """Return the best float32 FLOP/s over square products of several sides, on all cores."""
    torch.set_num_threads(cores())
    rates = []
    for side in (256, 512, 1024, 2048) if device == "cpu" else (2048, 8192):
        left, right, out = torch.randn(3, side, side, device=device)
        products = [partial(torch.mm, left, right, out=out)]
        if device == "cpu":  # which of MKL, NumPy's BLAS and oneDNN wins depends on the processor
            products.append(partial(np.matmul, left.numpy(), right.numpy(), out=out.numpy()))
            if torch.backends.mkldnn.is_available():
                products.append(partial(nn.functional.linear, left.to_mkldnn(), right.to_mkldnn()))
        for product in products:
            times = [seconds_per_call(product, seconds=seconds, device=device) for _ in range(3)]
            rates.append(2 * side**3 / min(times))
    return max(rates)
