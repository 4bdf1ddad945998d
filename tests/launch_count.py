"""Counts on the CPU what a run would launch on CUDA, and how often it would wait for the GPU."""

import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import modularl_td3
from modularl_td3 import devices
from modularl_td3.capture import captured
from modularl_td3.capture.fixed_memory import as_function
from modularl_td3.capture.program import Program
from modularl_td3.capture.trace import as_traced

PACKAGE = Path(modularl_td3.__file__).parent
NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}
# CUDAGeneratorState::replay_prologue fills in the seed and the offset for a graph that draws.
GENERATOR_FILLS = 2
READS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.cpu}
UPLOADS = {torch.tensor, torch.Tensor.new_tensor, torch.from_numpy}


class Launches:
    """Takes the CPU for an accelerator. `operations` and `reads` go by the line that made them."""

    def __init__(self, monkeypatch):
        self.operations, self.reads, self.replays = Counter(), Counter(), 0
        self._counting = self._in_graph = False
        monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
        monkeypatch.setattr(captured, "build_program", self._build_program)

    @contextmanager
    def counting(self):
        self.operations, self.reads, self.replays = Counter(), Counter(), 0
        self._counting = True
        with _Functions(self), _Operations(self):
            yield
        self._counting = False

    def note(self, counter, what, count=1):
        if self._counting and not self._in_graph:
            stack = [f for f in traceback.extract_stack() if f.filename != devices.__file__]
            callers = [frame for frame in stack if frame.filename.startswith(str(PACKAGE))]
            where = f"{Path(callers[-1].filename).name}:{callers[-1].lineno}" if callers else ""
            counter[f"{where} {what}"] += count

    def _build_program(self, trace, name, *_):
        """As on CUDA: the graph works on fixed memory, and the same code copies in and out."""

        def run():
            with as_traced():
                return list(trace.graph.forward(*trace.arguments, *trace.state))

        outputs = run()
        trace.undo()
        tags = [getattr(node.target, "tags", ()) for node in trace.graph.graph.nodes]
        draws = any(torch.Tag.nondeterministic_seeded in some for some in tags)

        def replay():
            self.replays += 1
            if draws:
                self.note(self.operations, f"generator of the {name}", GENERATOR_FILLS)
            self._in_graph = True
            for output, result in zip(outputs, run(), strict=True):
                output.copy_(result)
            self._in_graph = False

        launch = as_function(replay, trace.arguments, outputs)
        return Program(launch, launch)


class _Operations(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        launches, name = self.launches, func.overloadpacket.__name__
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}:
            launches.note(launches.reads, name)
        elif name.startswith("_foreach"):
            launches.note(launches.operations, name, 1 if _is_fused(*args[:2]) else len(args[0]))
        elif not (func.is_view or name in NO_KERNEL):
            launches.note(launches.operations, name)
        return func(*args, **(kwargs or {}))


class _Functions(TorchFunctionMode):
    """Sees the copies to and from the host that the CPU has no operation for."""

    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in READS | UPLOADS:  # a copy from pageable memory waits too
            self.launches.note(self.launches.reads, func.__name__)
        return func(*args, **(kwargs or {}))


def _is_fused(targets, sources):
    """The conditions of ATen/native/ForeachUtils.h, without which each pair is a launch."""

    def steps(tensor):
        return [(tensor.stride(dim), size) for dim, size in enumerate(tensor.shape) if size > 1]

    def is_dense(tensor):
        reach = sum(stride * (size - 1) for stride, size in steps(tensor))
        return reach + 1 == tensor.numel() and all(stride for stride, _ in steps(tensor))

    one_dtype = len({tensor.dtype for tensor in tree_leaves((targets, sources))}) == 1
    pairs = zip(targets, sources, strict=True)
    return one_dtype and all(is_dense(a) and steps(a) == steps(b) for a, b in pairs)
