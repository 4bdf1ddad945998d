"""Chooses the fastest way that this machine has to run a trace."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from modularl_td3.capture.cpu import CompilerError, compile_for_cpu
from modularl_td3.capture.cuda import compile_for_cuda
from modularl_td3.capture.faults import summary
from modularl_td3.capture.trace import Trace, as_traced
from modularl_td3.console import notify_once

Run = Callable[[list[Tensor]], list[Tensor]]


class Program(NamedTuple):
    """Both take the arguments that the graph uses, in any strides, and return fresh results."""

    run: Run
    repeat: Run  # may assume that no tensor has moved since the last `run`


def build_program(trace: Trace, name: str) -> Program:
    devices = {tensor.device for tensor in (*trace.arguments, *trace.state)}
    accelerator = next((device for device in devices if device.type != "cpu"), None)
    consequence = "its graph runs"
    try:
        if accelerator is None:
            executor = compile_for_cpu(trace, name)
            return Program(executor.run, executor.repeat)
        if accelerator.type == "cuda" and len(devices) == 1:
            launch = compile_for_cuda(trace, name, accelerator)
            return Program(launch, launch)
        notice = f"The {name} cannot be compiled for {' and '.join(sorted(map(str, devices)))}"
    except CompilerError as error:
        notice, consequence = str(error), "traced graphs run"
    except Exception as error:  # compilers fail in many ways, and the graph is still right
        notice = f"modularl_td3 failed to compile the {name} ({summary(error)})"
    notify_once(f"{notice}, so {consequence} uncompiled, which is slower.")

    def interpret(arguments: list[Tensor]) -> list[Tensor]:
        arguments = [tensor.detach().contiguous() for tensor in arguments]
        with as_traced():
            return list(trace.graph.forward(*arguments, *trace.state))

    return Program(interpret, interpret)
