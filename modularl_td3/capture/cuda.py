"""Compiles a trace with Inductor and replays it as one CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from modularl_td3.capture.fixed_memory import as_function
from modularl_td3.capture.trace import Trace
from modularl_td3.console import working
from modularl_td3.internals import pytorch

WARM_UP_RUNS = 3
# Random numbers come from torch's own generator: eager and compiled runs see the same noise.
INDUCTOR_OPTIONS = {"fallback_random": True}


def compile_kernels(trace: Trace) -> Callable[[], list[Tensor]]:
    """Return a function that runs the step on `trace.arguments`. Inductor caches it on disk."""
    inputs = [*trace.arguments, *trace.state]
    with torch.no_grad():
        kernels = pytorch.compile_with_inductor(trace.graph, inputs, INDUCTOR_OPTIONS)
    return torch.no_grad()(lambda: list(kernels(*inputs)))


def compile_for_cuda(
    trace: Trace, name: str, device: torch.device
) -> Callable[[list[Tensor]], list[Tensor]]:
    graph = torch.cuda.CUDAGraph()
    with working(f"Compiling the {name}"), torch.cuda.device(device):
        try:
            step = compile_kernels(trace)
            # Autotuning and cuBLAS's workspaces have to settle before capture, on a side stream.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(WARM_UP_RUNS):
                    step()
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(graph):
                results = step()
        finally:
            trace.undo()

    # A replay advances the generator, so that each draws new noise.
    return as_function(graph.replay, trace.arguments, results)
