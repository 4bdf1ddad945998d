import ctypes
import itertools

import pytest
import torch

from modularl_td3.capture import Captured, products
from modularl_td3.capture.cpu import compiler_name

pytestmark = pytest.mark.compiles


def layouts(*shape):
    """Row-major, column-major, with gaps, and with one row repeated."""
    *stack, rows, columns = shape
    yield torch.randn(shape)
    yield torch.randn(*stack, columns, rows).mT
    yield torch.randn(*stack, rows + 1, 2 * columns)[..., 1:, ::2]
    yield torch.randn(*stack, 1, columns).expand(shape)


def multiply(kernel, left, right):
    """Call the C function as compiled code does."""
    capsules = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors([left, right])
    unwrap, wrap = ctypes.pythonapi.PyCapsule_GetPointer, ctypes.pythonapi.PyCapsule_New
    unwrap.restype, wrap.restype = ctypes.c_void_p, ctypes.py_object
    handles = [ctypes.c_void_p(unwrap(ctypes.py_object(capsule), None)) for capsule in capsules]
    result = ctypes.c_void_p()
    assert kernel.aoti_torch_cpu_product(*handles, ctypes.byref(result)) == 0
    capsules.append(wrap(result, None, None))
    return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(capsules)[-1]


@pytest.mark.parametrize("instructions", products.INSTRUCTIONS)
def test_the_kernel_multiplies_any_sizes_and_strides(instructions, tmp_path, monkeypatch):
    if not products.has_kernel() or torch.backends.cpu.get_cpu_capability() < instructions:
        pytest.skip(f"needs Linux and {instructions}")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    products.build_kernel(compiler_name(), tmp_path / "kernel.so")
    kernel = ctypes.CDLL(str(tmp_path / "kernel.so"))
    sizes = itertools.product([(), (2,)], [1, 7, 390], [1, 6, 131], [1, 17, 64, 100])
    for stack, rows, inner, columns in sizes:
        pairs = itertools.product(layouts(*stack, rows, inner), layouts(*stack, inner, columns))
        for left, right in pairs:
            expected = (left.double() @ right.double()).float()
            assert torch.allclose(multiply(kernel, left, right), expected, atol=2e-4)


def test_every_route_of_a_compiled_product_agrees_with_pytorch():
    def step(matrix, stack):
        return {
            "biased": torch.addmm(matrix[0, :5], matrix, matrix.T),
            "outer": matrix[:, :1] @ matrix[:1],
            "to a column": matrix @ matrix[:1].T,
            "from a row": matrix[:1, :5] @ matrix,
            "stacked": stack @ stack.mT,
            "stacked and transposed": stack.mT @ stack,
            "float64": matrix.double() @ matrix.double().T,
        }

    arguments = torch.randn(5, 9), torch.randn(2, 7, 3)
    torch.testing.assert_close(Captured(step, name="products")(*arguments), step(*arguments))
