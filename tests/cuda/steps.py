"""Takes the traces that a GPU would be given, and checks their CUDA code against eager PyTorch."""

import os
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

from modularl_td3 import devices
from modularl_td3.capture import captured
from modularl_td3.capture.program import Program
from modularl_td3.capture.trace import Trace, as_traced
from tests.cuda import h100
from tests.recipes.runs import python


@dataclass
class Step:
    """A trace, and its last eager call: by then the optimiser and the tape hold something."""

    name: str
    trace: Trace
    inputs: list | None = None
    noise: torch.Tensor | None = None  # the generator's state
    outcome: list | None = None  # the results, then the inputs and that state as they were left

    def __call__(self, arguments):
        inputs = [*(tensor.detach().contiguous() for tensor in arguments), *self.trace.state]
        self.inputs, self.noise = _copies(inputs), torch.get_rng_state()
        with as_traced():
            results = list(self.trace.graph.forward(*inputs))
        self.outcome = _copies([*results, *inputs, torch.get_rng_state()])
        return results


@contextmanager
def collected_steps():
    """The CPU passes for a GPU. Captured steps are listed, and run as eager operations."""
    steps = []

    def build_program(trace, name, *_):
        steps.append(step := Step(name, trace))
        return Program(step, step)

    with (
        mock.patch.object(captured, "build_program", build_program),
        mock.patch.object(devices, "is_accelerator", lambda device: True),
    ):
        yield steps


def build(steps):
    """Lower each step and build its kernels for sm_90. Return the CUDA code."""
    sources = []
    for step in steps:
        sources.append(source := h100.lower(step.trace))
        binaries = h100.build(source)
        assert binaries, f"the {step.name} has no kernel"
        assert all(binary.startswith(b"\x7fELF") for binary in binaries.values())
        assert "cpp_fused" not in source, f"a part of the {step.name} would run on the CPU"
    return sources


def assert_interpreted_as_eager(steps, sources, folder):
    jobs, results = folder / "jobs.pt", folder / "results.pt"
    torch.save([(code, s.inputs, s.noise) for code, s in zip(sources, steps, strict=True)], jobs)
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = python("-m", "tests.cuda.interpreter", jobs, results, env=environment)
    assert done.returncode == 0, done.stderr
    for step, outcome in zip(steps, torch.load(results), strict=True):
        torch.testing.assert_close(
            outcome,
            step.outcome,
            atol=1e-5,
            rtol=1e-4,
            equal_nan=True,  # a buffer's unfilled rows hold anything; a run refuses any other NaN
            msg=lambda text, name=step.name: f"The {name}: {text}",
        )


def _copies(tensors):
    return [
        torch.empty_strided(like.shape, like.stride(), dtype=like.dtype).copy_(like)
        for like in tensors
    ]
