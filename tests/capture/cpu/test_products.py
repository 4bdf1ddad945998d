import itertools
import shutil

import pytest
import torch

from tests.capture.cpu.agreement import assert_agrees

pytestmark = pytest.mark.compiles


@pytest.fixture(params=["DEFAULT", "AVX2", "AVX512"])
def instructions(request, monkeypatch):
    available = torch.backends.cpu.get_cpu_capability()
    if request.param != "DEFAULT" and not (
        available.startswith("AVX") and available >= request.param
    ):
        pytest.skip(f"needs {request.param}")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: request.param)


def layouts(memory, *shape):
    """Row-major, column-major, with gaps, and with one row repeated."""
    *stack, rows, columns = shape
    for strides in ((columns, 1), (1, rows), (2 * columns + 1, 2), (0, 1)):
        yield memory.as_strided(shape, (*[7] * len(stack), *strides), 3)


@pytest.mark.usefixtures("instructions")
def test_the_kernel_multiplies_any_sizes_and_strides():
    sizes = [((), 2, 2, 2), ((2,), 7, 131, 17), ((), 390, 6, 100), ((2,), 13, 300, 64)]
    sizes += [((2,), 83, 131, 5), ((), 400, 20, 23)]

    def step(first, second):
        products = [
            left @ right
            for stack, rows, inner, columns in sizes
            for left, right in itertools.product(
                layouts(first, *stack, rows, inner), layouts(second, *stack, inner, columns)
            )
        ]
        return dict(enumerate(products))

    assert_agrees(step, lambda: [torch.randn(40_000), torch.randn(40_000)], atol=2e-4)


@pytest.mark.usefixtures("instructions")
def test_biases_and_relus_are_applied_with_the_product():
    def step(x, first, bias, second):
        hidden = torch.baddbmm(bias, x, first.mT).relu()
        output = (hidden @ second.mT).relu()
        weights = [first, bias, second]
        for weight, gradient in zip(
            weights, torch.autograd.grad(output.sum(), weights), strict=True
        ):
            weight.data.sub_(gradient, alpha=0.01)
        broken = x[0].where(x[0] < 3, torch.nan)
        return {"output": output.detach(), "NaN": (broken @ first[0].detach().T).relu()}

    def state():
        shapes = [(2, 83, 150), (2, 1, 83), (2, 5, 83)]
        return [torch.randn(2, 21, 150), *(torch.randn(shape).requires_grad_() for shape in shapes)]

    assert_agrees(step, state, atol=2e-4)


def test_every_route_of_a_compiled_product_agrees_with_pytorch():
    def step(matrix, stack):
        return {
            "biased": torch.addmm(matrix[0, :5], matrix, matrix.T),
            "scaled": torch.addmm(matrix[:, :1], matrix, matrix.T, beta=0.5, alpha=2),
            "outer": matrix[:, :1] @ matrix[:1],
            "to a column": matrix @ matrix[:1].T,
            "from a row": matrix[:1, :5] @ matrix,
            "stacked": stack @ stack.mT,
            "stacked and transposed": stack.mT @ stack,
            "float64": matrix.double() @ matrix.double().T,
        }

    assert_agrees(step, lambda: [torch.randn(5, 9), torch.randn(2, 7, 3)])


@pytest.mark.parametrize("name", ["g++", "clang++", "x86_64-conda-linux-gnu-g++"])
def test_each_compiler_builds_unaligned_products_and_vector_maths(name, monkeypatch):
    if not shutil.which(name):
        pytest.skip(f"needs {name}")
    monkeypatch.setenv("CXX", name)
    assert_agrees(
        lambda x, w: {"y": (x[1:, 1:] @ w[:, 1:]).tanh().exp()},
        lambda: [torch.randn(40, 38), torch.randn(37, 68)],
    )
