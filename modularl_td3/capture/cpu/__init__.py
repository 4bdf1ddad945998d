"""Compiles a trace into a list of C++ kernel calls. docs/compilation.md explains how."""

from dataclasses import replace

from modularl_td3.capture.cpu.compiler import CompilerError, find_compiler
from modularl_td3.capture.cpu.epilogues import with_epilogues
from modularl_td3.capture.cpu.executor import Executor
from modularl_td3.capture.cpu.fusion import fused
from modularl_td3.capture.cpu.inlining import accesses, inlined
from modularl_td3.capture.cpu.kernels import Kernel, write_kernel
from modularl_td3.capture.cpu.libraries import load_functions
from modularl_td3.capture.cpu.lowering import lower
from modularl_td3.capture.cpu.steps import LoopNest, Step, buffers
from modularl_td3.capture.trace import Trace

__all__ = ["CompilerError", "compile_for_cpu"]


def compile_for_cpu(trace: Trace, name: str) -> Executor:
    compiler = find_compiler()
    lowered = lower(trace)
    steps = fused(with_epilogues(inlined(lowered.steps)))
    kernels = _write_kernels(steps)
    bodies = [kernel.body for kernel in kernels.values()]
    functions = load_functions(bodies, compiler, f"Compiling the {name}")
    return Executor(replace(lowered, steps=steps), kernels, functions)


def _write_kernels(steps: list[Step]) -> dict[Step, Kernel]:
    readers, _ = accesses(steps)
    kernels: dict[Step, Kernel] = {}
    for position, step in enumerate(steps):
        if isinstance(step, LoopNest):
            written = buffers(step.writes())
            needed = {buffer for buffer in written if max(readers[buffer], default=0) > position}
            kernels[step] = write_kernel(step, needed)
    return kernels
