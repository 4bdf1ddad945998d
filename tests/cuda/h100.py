"""Inductor's CUDA code for a trace that was taken on the CPU, and its binaries for an H100."""

import copy
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch import fx
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, scheduler
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget

from modularl_td3.console import quietly
from modularl_td3.internals.inductor import compile_graph
from tests.cuda.modules import load

GPU = torch.device("cuda:0")
PROPERTIES = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    multi_processor_count=132,
    warp_size=32,
    regs_per_multiprocessor=65_536,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
    shared_memory_per_multiprocessor=228 * 2**10,
)
# Each of these would run something on the GPU, or keep what was made without one.
WITHOUT_A_DRIVER = {
    "shape_padding": False,
    "joint_graph_constant_folding": False,
    "use_static_cuda_launcher": False,
    "fx_graph_cache": False,
}


class Lowered(BaseException):
    """Carries the code out of Inductor, before it is loaded."""


@contextmanager
def pretended():
    target = GPUTarget("cuda", 90, PROPERTIES.warp_size)
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: GPU.index)
    answers = [
        (torch.cuda, "current_device", GPU.index),
        (torch.cuda, "get_device_properties", PROPERTIES),
        (CudaInterface, "get_device_properties", PROPERTIES),
        (CudaInterface, "is_bf16_supported", True),
        (scheduler, "has_triton", True),
        (triton_helpers, "set_driver_to_gpu", None),
    ]
    with ExitStack() as stack:
        stack.enter_context(config.patch(WITHOUT_A_DRIVER))
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        for owner, name, answer in answers:
            stack.enter_context(mock.patch.object(owner, name, mock.Mock(return_value=answer)))
        yield


def lower(trace):
    """Return the Python module that Inductor writes: Triton kernels, and `call(inputs)`."""
    graph = copy.deepcopy(trace.graph.graph)
    for node in graph.nodes:
        if node.kwargs.get("device") is not None:
            node.update_kwarg("device", GPU)
    with FakeTensorMode():
        inputs = [
            torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=GPU)
            for like in (*trace.arguments, *trace.state)
        ]

    def hand_over(lowering):
        raise Lowered(lowering.codegen()[0].value)

    with pretended(), mock.patch.object(GraphLowering, "compile_to_module", hand_over), quietly():
        try:
            with torch.no_grad():
                compile_graph(fx.GraphModule(trace.graph, graph), inputs)
        except Lowered as lowered:
            return lowered.args[0]
    raise AssertionError("Inductor wrote no code")


def build(source):
    """Return each kernel's machine code, for the first of the block sizes that would be tried."""
    with pretended(), TemporaryDirectory() as folder:
        return {
            name: tuner._precompile_config(tuner.configs[0]).kernel.asm["cubin"]
            for name, tuner in load(source, Path(folder)).items()
            if isinstance(tuner, CachingAutotuner)
        }
