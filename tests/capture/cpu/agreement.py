"""Runs a step eagerly and compiled, on the same numbers, and compares all that it does."""

import math
import warnings

import torch

from modularl_td3.capture import Captured
from modularl_td3.capture.cpu.lowering import lower
from modularl_td3.capture.cpu.steps import TorchCall
from modularl_td3.capture.trace import as_graph
from modularl_td3.capture.tracer import Tracer

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e-40, 100.0, -100.0, math.inf, -math.inf, math.nan]


def sample(shape, dtype=torch.float32, special=False):
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if not dtype.is_floating_point:
        return torch.randint(-100, 100, shape).to(dtype)
    values = torch.randn(shape, dtype=dtype)
    if special:
        chosen = torch.tensor(SPECIAL, dtype=dtype)[torch.randint(len(SPECIAL), shape)]
        values = torch.where(torch.rand(shape) < 0.5, chosen, values)
    return values


def assert_agrees(step, make_state, *, calls=2, rtol=2e-5, atol=2e-5):
    """`step(*state)` returns a dict and may change its state. Each call gets new values."""
    outcomes = []
    for enabled in (False, True):
        torch.manual_seed(1)
        state = make_state()
        captured = Captured(lambda state=state: step(*state), name="step", enabled=enabled)
        seen = []
        for _ in range(calls):
            for tensor, values in zip(state, make_state(), strict=True):
                tensor.detach().copy_(values)
            with warnings.catch_warnings(action="error", category=UserWarning):
                results = {key: value.clone() for key, value in captured().items()}
            seen.append((results, [tensor.clone() for tensor in state]))
        outcomes.append((seen, torch.rand(1)))
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=rtol, atol=atol, equal_nan=True)


def trace(step, arguments):
    tracer = Tracer(arguments)
    tracer.run(step)
    tracer.recorder.undo()
    return as_graph(tracer, {})


def left_to_pytorch(step, state):
    steps = lower(trace(lambda: list(step(*state).values()), [])).steps
    return {str(step.function) for step in steps if isinstance(step, TorchCall)}
