"""Runs Inductor's CUDA code on the CPU, with its kernels under Triton's interpreter.

Triton chooses its interpreter as it is imported, so this is a program of its own:
`TRITON_INTERPRET=1 python -m tests.cuda.interpreter JOBS RESULTS`.
"""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import triton.language as tl
from scipy import special
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.triton_heuristics import GridExpr
from triton.runtime.interpreter import TensorHandle

from tests.cuda.modules import load

BLOCKS = {"XBLOCK": 64, "YBLOCK": 32, "ZBLOCK": 8, "R0_BLOCK": 256, "R1_BLOCK": 16}
ON_THE_CPU = {
    "guards._empty_strided_cuda": "guards._empty_strided_cpu",
    "torch.cuda._DeviceGuard(0)": "nullcontext()",
    "torch.cuda.set_device(0)": "",
    "get_raw_stream(0)": "None",
    "device(type='cuda', index=0)": "device(type='cpu')",
}


class Libdevice:
    """The interpreter lacks NVIDIA's library of mathematical functions."""

    def __getattr__(self, name):
        renamed = {"nearbyint": np.rint, "erf": special.erf, "rsqrt": lambda x: 1 / np.sqrt(x)}
        renamed |= {"fma": lambda x, y, z: x.astype(np.float64) * y + z}
        return partial(self._apply, renamed.get(name) or getattr(np, name))

    @staticmethod
    def _apply(function, *operands):
        like = next(operand for operand in operands if isinstance(operand, tl.tensor))
        values = function(*(x.handle.data if isinstance(x, tl.tensor) else x for x in operands))
        dtype = tl.int1 if values.dtype == bool else like.dtype
        values = values if values.dtype == bool else values.astype(like.handle.data.dtype)
        is_block = any(isinstance(x, tl.tensor) and x.type.is_block() for x in operands)
        kind = tl.block_type(dtype, list(values.shape)) if is_block else dtype
        return tl.tensor(TensorHandle(values, dtype), kind)


class Kernel:
    """Stands in for Inductor's autotuner, with one choice of block sizes."""

    def __init__(self, about, function):
        self._about, self._function = about, function

    def run(self, *arguments, stream):
        names = self._function.arg_names
        sizes = {n: x for n, x in zip(names, arguments, strict=False) if isinstance(x, int)}
        blocks = {name: BLOCKS[name] for name in names[len(arguments) :]}
        if sizes.get("xnumel") == 1 and "XBLOCK" in blocks:  # such a kernel has no mask along x
            blocks["XBLOCK"] = 1
        grid = GridExpr.from_meta(self._about, blocks).eval_slow(sizes | blocks)
        self._function[grid](*arguments, **blocks)


def tuned(*, inductor_meta, **_):
    return partial(Kernel, inductor_meta)


def run(source, inputs, noise, folder):
    """Return the results, and after them the inputs and the generator as the step left them."""
    for on_cuda, on_cpu in ON_THE_CPU.items():
        source = source.replace(on_cuda, on_cpu)
    module = load(f"from contextlib import nullcontext\n{source}", folder)
    torch.set_rng_state(noise)
    with np.errstate(all="ignore"):  # masked lanes hold anything
        return [*module["call"](list(inputs)), *inputs, torch.get_rng_state()]


def main(jobs, results):
    triton_helpers.libdevice = Libdevice()
    triton_helpers.set_driver_to_gpu = lambda: None
    for kind in "pointwise", "reduction", "persistent_reduction", "foreach":
        setattr(triton_heuristics, kind, tuned)
    outcomes = []
    for job in torch.load(jobs):
        with TemporaryDirectory() as folder:
            outcomes.append(run(*job, Path(folder)))
    torch.save(outcomes, results)


if __name__ == "__main__":
    main(*sys.argv[1:])
