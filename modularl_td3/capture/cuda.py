"""Compiles a trace with Inductor and replays it as one CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from modularl_td3.capture.fixed_memory import as_function
from modularl_td3.capture.trace import Trace, as_traced
from modularl_td3.console import quietly, working
from modularl_td3.internals import inductor
from modularl_td3.internals.pytorch import register_generator

WARM_UP_RUNS = 2

Step = Callable[[], list[Tensor]]


@dataclass
class _Lane:
    """The graphs that were captured on one stream, each with the kernels that it points to.

    They share the stream's cuBLAS workspace, which PyTorch frees with the first of them to go, so
    they go together. Most lanes have one graph: a stream recurs only after 32 others.
    """

    graphs: list[tuple[torch.cuda.CUDAGraph, Step]] = field(default_factory=list)

    def replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """A method, so that whoever can replay a graph keeps its lane."""
        graph.replay()  # advances the generators, so that each replay draws new noise


_lanes: WeakValueDictionary[torch.cuda.Stream, _Lane] = WeakValueDictionary()


def compile_for_cuda(
    trace: Trace, name: str, device: torch.device
) -> Callable[[list[Tensor]], list[Tensor]]:
    with working(f"Compiling the {name}"), torch.cuda.device(device), as_traced():
        _require_noise_on(device, trace)
        # `torch.cuda.graph` would take one stream for all, on the GPU that it met first.
        stream = torch.cuda.Stream()
        try:
            step = compile_kernels(trace)
            with _switched_to(stream):
                for _ in range(WARM_UP_RUNS):  # autotuning and cuBLAS settle before capture
                    step()
                    trace.undo()  # or a cursor would run past the end of what it indexes
                with _without_synchronising():  # which would abort the capture, and spoil the RNG
                    step()
                trace.undo()
                lane, graph = _lanes.setdefault(stream, _Lane()), torch.cuda.CUDAGraph()
                lane.graphs.append((graph, step))
                for generator in set(trace.generators):
                    register_generator(graph, generator)
                # By default a CUDA call in any other thread would spoil the capture.
                capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
                with garbage_collection_paused(), capture:
                    results = step()
        finally:
            trace.undo()
    return as_function(partial(lane.replay, graph), trace.arguments, results)


def compile_kernels(trace: Trace) -> Step:
    """Return a function that runs the step on `trace.arguments`. Inductor caches it on disk."""
    inputs = [*trace.arguments, *trace.state]
    with torch.no_grad(), quietly():
        kernels = inductor.compile_graph(trace.graph, inputs)
    return torch.no_grad()(lambda: list(kernels(*inputs)))


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Surround a CUDA capture, in which freeing an earlier graph or its memory is an error."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _switched_to(stream: torch.cuda.Stream) -> Iterator[None]:
    """The block's work follows what is queued, and what comes after it waits, even on a failure."""
    before = torch.cuda.current_stream()
    stream.wait_stream(before)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        before.wait_stream(stream)


@contextmanager
def _without_synchronising() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with quietly():
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _require_noise_on(device: torch.device, trace: Trace) -> None:
    """A graph replays only the GPU's work, so it would use one draw of the CPU's for ever."""
    for node in trace.graph.graph.nodes:
        where = node.kwargs.get("device") or device
        if where.type != device.type and any(map(inductor.draws, [node, *node.users])):
            raise ValueError(f"it draws random numbers on {where}; draw them on {device}")
