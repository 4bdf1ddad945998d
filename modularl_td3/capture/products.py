"""Sends each matrix product of a CPU graph the way that is quickest for its shape.

At the sizes of RL networks, MKL spends much of its time copying, and on AMD's processors it leaves
AVX-512 unused. oneDNN needs about 10 µs to start. So on x86 Linux they go to `products.cpp`.
"""

import copy
import ctypes
import hashlib
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten

SOURCE = Path(__file__).with_suffix(".cpp")
INSTRUCTIONS = {"AVX2": ["-mavx2", "-mfma"], "AVX512": ["-mavx512f", "-mfma"]}
DECLARATION = (
    "AOTITorchError aoti_torch_cpu_product(AtenTensorHandle, AtenTensorHandle, AtenTensorHandle*)"
)


@torch.library.custom_op("modularl_td3::product", mutates_args=())
def _kernel(left: Tensor, right: Tensor) -> Tensor:
    """Stands for the C++ function, which compiled code calls in its place."""
    return left @ right


_kernel.register_fake(lambda left, right: left.new_empty((*left.shape[:-1], right.shape[-1])))


def has_kernel() -> bool:
    return sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in INSTRUCTIONS


def kernel_options() -> dict[str, Any]:
    """Return what Inductor needs to know to call the kernel."""
    shims = {torch.ops.modularl_td3.product.default: [DECLARATION]}
    return {"aot_inductor.custom_ops_to_c_shims": shims}


def fingerprint(*, kernel: bool) -> str:
    """A compiled step finds the kernel as it is loaded, so it does not depend on its source."""
    code = Path(__file__).read_bytes() + (SOURCE.read_bytes() if kernel else b"")
    machine = (torch.__version__, torch.backends.cpu.get_cpu_capability())
    return hashlib.sha256(code + repr(machine).encode()).hexdigest()[:32]


def build_kernel(compiler: str, library: Path) -> None:
    root = Path(torch.__file__).parent
    flags = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    flags += INSTRUCTIONS[torch.backends.cpu.get_cpu_capability()]
    paths = [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-ltorch_cpu", f"-o{library}"]
    subprocess.run([compiler, *flags, SOURCE, *paths], check=True, capture_output=True)


def load_kernel(library: Path) -> None:
    """Make its function known to the compiled steps that are loaded later."""
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def with_quick_products(graph: fx.GraphModule) -> fx.GraphModule:
    """Return a graph that chooses as it is traced, which is when it meets the shapes."""
    replacements: dict[Any, Any] = {
        aten.mm.default: _product,
        aten.bmm.default: _product,
        aten.addmm.default: _biased_product,
    }
    nodes = copy.deepcopy(graph.graph)
    for node in nodes.nodes:
        if node.op == "call_function" and not node.kwargs:
            node.target = replacements.get(node.target, node.target)
    return fx.GraphModule(graph, nodes)


def _biased_product(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return _product(left, right) + bias  # the sum fuses with what follows


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype != torch.float32 or not left.numel() or not right.numel():
        return left @ right
    if left.ndim == 3 and left.stride(-1) != 1:
        # The gradient of stacked weights, which autograd is about to transpose. The two
        # transpositions cancel in the compiler.
        return _by_shape(right.mT, left.mT).mT.contiguous()
    return _by_shape(left, right)


def _by_shape(left: Tensor, right: Tensor) -> Tensor:
    """Products with a vector become loops, which the compiler fuses with their neighbours."""
    rows, inner, columns = *left.shape[-2:], right.shape[-1]
    if inner == 1:
        return (left * right).contiguous()
    if 1 in (rows, columns) and left.stride(-1) == right.stride(-2) == 1:
        return (left.unsqueeze(-2) * right.mT.unsqueeze(-3)).sum(-1)
    return _kernel(left, right) if has_kernel() and rows > 1 else left @ right
