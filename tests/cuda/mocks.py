"""A `torch.cuda` that runs everything on the CPU at once, and notes how it was used."""

import gc
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from modularl_td3.capture import captured, cuda
from modularl_td3.capture.program import Program


class Stream:
    def __init__(self, device):
        self.device, self.wait_stream = device, mock.Mock()


class Graph:
    def __init__(self):
        self.generators = []

    def register_generator_state(self, generator):
        self.generators.append(generator)

    def replay(self):
        for fixed, result in zip(self.results, self.step(), strict=True):
            fixed.copy_(result)


class MockCuda:
    """Sends captured steps through `compile_for_cuda`, with their graphs in place of kernels."""

    def __init__(self, monkeypatch, device="cpu"):
        self.captures, self._device, self._capturing = [], None, None
        self.modes = []
        answers = {
            "CUDAGraph": Graph,
            "Stream": lambda: Stream(self._device),
            "current_stream": lambda: Stream(self._device),
            "stream": mock.MagicMock(),
            "get_sync_debug_mode": lambda: 0,
            "set_sync_debug_mode": self.modes.append,
            "device": self._on,
            "graph": self._capture,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(cuda, "compile_kernels", lambda trace: self._kernels(trace))

        def build_program(trace, name, *_):
            launch = cuda.compile_for_cuda(trace, name, torch.device(device))
            return Program(launch, launch)

        monkeypatch.setattr(captured, "build_program", build_program)

    def _kernels(self, trace):
        run = partial(trace.graph.forward, *trace.arguments, *trace.state)

        def step():
            results = list(run())
            if (graph := self._capturing) is not None:
                graph.step, graph.results = run, results
            return results

        return step

    @contextmanager
    def _on(self, device):
        self._device = device
        yield
        self._device = None

    @contextmanager
    def _capture(self, graph, stream=None, **_):
        self.captures.append(
            SimpleNamespace(stream=stream, generators=graph.generators, collecting=gc.isenabled())
        )
        self._capturing = graph
        yield
        self._capturing = None
