"""Chooses the fastest way that this machine has to run a trace."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from modularl_td3.capture.cpu import compile_for_cpu, compiler_name, has_compiler
from modularl_td3.capture.cuda import compile_for_cuda
from modularl_td3.capture.trace import Trace

Program = Callable[[list[Tensor]], list[Tensor]]


def build_program(trace: Trace, name: str) -> Program:
    devices = {tensor.device for tensor in (*trace.arguments, *trace.state)}
    accelerator = next((device for device in devices if device.type != "cpu"), None)
    try:
        if accelerator is None and has_compiler():
            return compile_for_cpu(trace, name)
        if accelerator is None:
            notice = f"Found no C++ compiler ({compiler_name()}; install it or set CXX)"
        elif accelerator.type == "cuda" and len(devices) == 1:
            return compile_for_cuda(trace, name, accelerator)
        else:
            notice = f"The {name} cannot be compiled for {' and '.join(sorted(map(str, devices)))}"
    except Exception as error:  # Inductor fails in many ways, and the graph is still right
        notice = f"Compiling the {name} failed ({summary(error)})"
    warnings.warn(f"{notice}, so the traced graph runs uncompiled, which is slower.", stacklevel=1)

    @torch.no_grad()
    def replay(arguments: list[Tensor]) -> list[Tensor]:
        return list(trace.graph.forward(*arguments, *trace.state))

    return replay


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
