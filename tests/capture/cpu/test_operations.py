"""Each operation that the generator knows, against eager PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from modularl_td3.capture import Captured
from modularl_td3.capture.cpu.formulas import LIBRARY_FUNCTIONS
from tests.capture.cpu.agreement import assert_agrees, left_to_pytorch, sample

pytestmark = pytest.mark.compiles

INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor"]
ACTIVATIONS = ["relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "softplus"]


def applied(names, *operands, among=torch):
    return {name: getattr(among, name)(*operands) for name in names}


def numbered(*results):
    return dict(enumerate(results))


def assert_native_and_right(step, make_state, **tolerances):
    assert left_to_pytorch(step, make_state()) == set()
    assert_agrees(step, make_state, **tolerances)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_floating_point_functions_on_special_values(dtype):
    def step(x, y, z):
        unary = [name for name, count in LIBRARY_FUNCTIONS.items() if count == 1]
        unary += ["sqrt", "rsqrt", "floor", "ceil", "trunc", "round", "sigmoid", "reciprocal"]
        unary += ["neg", "abs", "sign", "sgn", "isnan", "isinf", "logical_not", "nan_to_num"]
        unary += ["hardshrink"]
        binary = ["add", "sub", "rsub", "mul", "div", "pow", "atan2", "hypot"]
        return (
            applied(unary, x)
            | applied([*binary, *COMPARISONS, "maximum", "minimum"], x, y)
            # PyTorch's vector code gives NaN if the quotient overflows, unlike its scalar code.
            | applied(["fmod", "remainder"], x, y.masked_fill(y.abs() < 1e-30, 0))
            | applied(["clamp", "addcmul", "addcdiv"], x, y, z)
            | numbered(
                *(x**power for power in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)),
                *(2**x, x.clamp(min=0.1), x.clamp(max=y), x.relu(), x.add(y, alpha=0.3)),
                *(torch.where(x > 0, y, 2.0), x.masked_fill(y < z, -torch.inf), x.bool()),
                x.div(y, rounding_mode="trunc"),
                x.nan_to_num(0, 1, 2).lerp(y.nan_to_num(0, 1, 2), z.nan_to_num(0, 1, 2)),
            )
        )

    assert_native_and_right(step, lambda: [sample((301,), dtype, special=True) for _ in range(3)])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_functions_wrap_and_round_as_in_pytorch(dtype):
    def step(x, y):
        binary = ["add", "sub", "mul", "div", "maximum", "minimum", *COMPARISONS]
        binary += [f"bitwise_{name}" for name in ("and", "or", "xor", "left_shift", "right_shift")]
        return (
            applied(binary, x, y)
            | applied(["neg", "abs", "sign", "bitwise_not", "sin"], x)
            | numbered(x // 7, x % 7, x.fmod(7), x.div(7, rounding_mode="trunc"), x**3, x * 0.5)
            | {"hash": ((x.long() ^ (y >> 3)) * 0x735A2D97735A2D97 << 2) & (2**32 - 1)}
        )

    assert_native_and_right(step, lambda: [sample((131,), dtype) for _ in range(2)])


def test_types_are_promoted_and_cast_as_in_pytorch():
    dtypes = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float32, torch.float64]

    def step(*tensors):
        results = []
        for x in tensors:
            results += [x + True, x * 2, x > 0.5, x.sum(), x.amax(), x.any(), x.all(0)]
            for y in tensors:
                results += [x + y, x * y[0], x < y, x.to(y.dtype)]
        flags, *_, single, double = tensors
        return numbered(*results, ~flags, single.mul_(double), flags.logical_xor_(single))

    assert_agrees(step, lambda: [sample((19,), dtype) for dtype in dtypes])


@pytest.mark.parametrize("special", [False, True])
def test_reductions_along_any_dimensions(special):
    def step(x, long):
        results = [long.sum(), long.mean(0), long.amax(0), x.max(), x.min(), x[0, 0, 0].sum()]
        for y in (x, x.permute(2, 0, 1)[::2]):
            for dims in (0, 1, -1, (0, 2)):
                results += [y.sum(dims), y.amax(dims, True), y.amin(dims), y.var(dims)]
                results += [y.norm(dim=dims), (y > 2).any(dims)]
            results += [*y.max(1), *y.round().min(-1, True), y.argmax(0), y.prod(1)]
            results += [y.cumsum(0), y.cumsum(-1), (y > 0).cumsum(1)]
        return numbered(*results, x.std(), x.norm(1), x.norm(torch.inf), x[:, :1].cumsum(1))

    def state():
        return [sample((3, 7, 70), special=special), sample((5000, 3))]

    assert_native_and_right(step, state, atol=2e-4)


def test_layers_and_losses_with_their_gradients():
    def step(x, y, weight, bias, mean, variance):
        variance.abs_()
        outputs = applied([*ACTIVATIONS, "tanh", "sigmoid"], x, among=functional)
        outputs |= applied(["mse_loss", "huber_loss", "smooth_l1_loss"], x, y, among=functional)
        outputs |= numbered(
            *(x.softmax(-1), x.log_softmax(0), functional.gelu(x, approximate="tanh")),
            functional.layer_norm(x, [20], weight, bias),
            functional.batch_norm(x, mean.clone(), variance.clone(), weight, bias),
            functional.batch_norm(x, mean, variance, weight, bias, training=True),
            *(x[2], x[:, 3:9:2], x.repeat(2, 1, 3), x @ weight, weight @ bias),
            torch.cat([x, y[:, :3], x[:, :0]], dim=1),
            torch.stack([x, y], dim=-1),
        )
        results = {name: output.detach() for name, output in outputs.items()}
        for name, output in outputs.items():
            inputs = [x, weight, bias]
            gradients = torch.autograd.grad(output.sin().sum(), inputs, materialize_grads=True)
            results |= {(name, n): gradient for n, gradient in enumerate(gradients)}
        return results

    def state():
        x, weight, bias = (sample(shape).requires_grad_() for shape in [(9, 20), (20,), (20,)])
        return [x, sample((9, 20)), weight, bias, sample((20,)), sample((20,))]

    assert_native_and_right(step, state, atol=1e-4)


def test_gathers_and_scatters_with_repeated_indices():
    def step(x, values, index, order):
        rows, columns = index[:, 0] % 5, index[0] % 6
        grid = (index[:5, :6] % 5)[..., None].expand(5, 6, 20)
        order = order.argsort()
        results = numbered(
            *(x[rows], x[:, columns], x[rows - 5, :, rows], x[rows[:, None], columns]),
            *(x[:, columns, columns], x.index_select(-1, rows.int()), x.gather(0, grid)),
            x.scatter_add(0, grid, values),
            x.scatter(1, order[:3].reshape(1, 3, 1), 2.0),
            x.scatter(0, order.reshape(5, 1, 1), values),
            x.index_add(1, columns[:6], values),
            x.index_put((rows,), values[0, 0], accumulate=True),
            x.index_copy(0, order, values),
        )
        x[order[:2], 1:3] = values[0, :2]
        x.index_copy_(0, order[4:], values[:1])
        return results

    def state():
        return [sample((5, 6, 20)), sample((5, 6, 20)), sample((8, 7), torch.int64), sample((5,))]

    assert left_to_pytorch(step, state()) == {"aten.sort.default"}
    assert_agrees(step, state)


@pytest.mark.parametrize("wrong", [-6, 5, 2**40])
@pytest.mark.parametrize(
    "use",
    [
        lambda state, index: state.add_(state[index].sum()),
        lambda state, index: state.add_(state.gather(0, index).sum()),
        lambda state, index: state.index_put_((index,), torch.ones(())),
        lambda state, index: state.scatter_add_(0, index, torch.ones(2)),
    ],
)
def test_an_index_out_of_range_raises_and_writes_nothing(use, wrong):
    memory = torch.zeros(15)
    state = memory[5:10]
    step = Captured(lambda index: use(state, index), name="step")
    for _ in range(2):  # the second call runs the step's Python too
        step(torch.tensor([0, 4]))
    before = memory.clone()
    with pytest.raises(IndexError, match="size 5"):
        step(torch.tensor([1, wrong]))
    assert torch.equal(memory, before)
    step(torch.tensor([0, 4]))


def test_random_numbers_are_pytorchs_in_the_same_order():
    def step(x):
        torch.rand(3)  # nobody reads it, but it moves the generator on
        return numbered(
            *(torch.randn(40), torch.rand_like(x.T), torch.randint(3, 9, (5,)), torch.randperm(6)),
            *(functional.dropout(x), torch.randn_like(x[:, ::2]), torch.randint_like(x, 7)),
            *(x.sigmoid().bernoulli(), torch.normal(x, 0.5), x.clone().exponential_()),
        )

    assert_agrees(step, lambda: [sample((6, 8))], rtol=0, atol=0)


def test_foreach_operations_become_loops():
    def step(*tensors):
        a, b, c = list(tensors[:2]), list(tensors[2:4]), tensors[4]
        torch._foreach_lerp_(a, b, 0.1)
        torch._foreach_mul_(a, c)
        torch._foreach_addcmul_(a, b, b, value=0.3)
        roots = torch._foreach_sqrt(torch._foreach_abs(a))
        torch._foreach_add_(roots, [1.0, 2.0])
        torch._foreach_addcdiv_(b, a, roots, [0.5, -0.5])
        torch._foreach_maximum_(a, b)
        torch._foreach_sub_(b, a, alpha=2)
        torch._foreach_copy_(a, torch._foreach_pow(0.9, b))
        return numbered(*torch._foreach_norm(a), *torch._foreach_norm(b, 1))

    assert_native_and_right(step, lambda: [sample(s) for s in [(5, 9), (7,), (5, 9), (7,), ()]])


def test_what_the_generator_does_not_know_is_left_to_pytorch():
    layers = nn.ModuleList(
        [
            nn.Conv1d(4, 4, 3, padding=1),
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
            nn.LSTM(8, 8),
            nn.GRU(8, 8),
        ]
    )

    def step(x, whole):
        y = layers[3](layers[2](layers[1](layers[0](x)))[0])[0]
        gradients = torch.autograd.grad(y.square().sum(), list(layers.parameters()))
        return numbered(
            *(*gradients, *x.sort(), x.cumprod(1), x.half() * 2, x.round(decimals=1)),
            *(x[:0].sum(), x[:0] + 1, whole // (whole.abs() + 1), torch.fft.rfft(x).abs()),
            torch.add(x, 1, out=torch.empty(0)),
        )

    assert_agrees(step, lambda: [sample((3, 4, 8)), sample((5,), torch.int64)], atol=1e-4)


def test_an_integer_division_by_zero_raises():
    step = Captured(lambda x: 7 // x, name="step")
    assert step(torch.tensor([2])) == 3
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        step(torch.tensor([0]))
