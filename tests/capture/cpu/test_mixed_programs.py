"""Random programs of mixed types, sizes and special values, with gradients, against eager PyTorch.

A value that is used again is a small multiple of 1/2, NaN or infinite, so that the order of a sum
changes nothing and no comparison hangs on a last bit. Inexact results are only compared.
"""

import random
from contextlib import suppress

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.capture.cpu.agreement import assert_agrees
from tests.capture.cpu.test_programs import some_view

pytestmark = pytest.mark.compiles

LENGTH = 40
SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 16, 17, 33, 65]  # around the unrolled, vector and strip lengths
FLOATS = [torch.float32, torch.float32, torch.float32, torch.float64]
TYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
NUMBERS = [0, 1, 2, 3, -1, -3, 0.5, -1.5, 2.0, True, 200, -200]

UNARY = "neg abs sign relu floor ceil round trunc isnan isinf logical_not bitwise_not square"
BINARY = """add sub mul maximum minimum eq ne lt le gt ge clamp_min clamp_max logical_and logical_or
    logical_xor bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"""
INEXACT = "exp log tanh sigmoid sqrt rsqrt reciprocal sin erf log1p expm1 atan"


def tame(x):
    return x.clamp(-9, 9).round() if x.is_floating_point() else x


def finite(x):
    return x.nan_to_num(0, 9, -9).clamp(-9, 9) if x.is_floating_point() else x


class Step:
    """One operation, chosen by a seed among those below. Each returns values to use again."""

    def __init__(self, seed, values):
        self.random, self.values, self.compared = random.Random(seed), values, []
        self.x = some_view(self.random, self.pick(self.pick([values[-5:], values])))
        self.dim = self.random.randrange(-self.x.ndim, self.x.ndim) if self.x.ndim else 0
        self.kind = self.pick([name for name in vars(Step) if name.startswith("do_")])
        self.notes = [self.kind, self.x.dtype, list(self.x.shape)]

    def pick(self, options):
        chosen = self.random.choice(options.split() if isinstance(options, str) else options)
        if isinstance(chosen, str | int | float | torch.dtype) and hasattr(self, "notes"):
            self.notes.append(chosen)
        return chosen

    def like(self, shape):
        """A view of any value that broadcasts to `shape`, or else its elements, repeated."""
        for _ in range(10):
            y = some_view(self.random, self.pick(self.values))
            with suppress(RuntimeError):
                if torch.broadcast_shapes(y.shape, shape) == shape:
                    self.notes += [y.dtype, list(y.shape)]
                    return y
        count = torch.Size(shape).numel()
        return y.flatten().repeat(-(-count // y.numel()))[:count].reshape(shape)

    def operand(self):
        return self.pick(NUMBERS) if self.random.random() < 0.3 else self.like(self.x.shape)

    def typed(self, shape, dtype=None):
        return finite(self.like(shape)).to(dtype or self.x.dtype).expand(shape)

    def index(self, shape, size):
        return self.typed(shape, self.pick([torch.int64] * 3 + [torch.int32])) % size

    def do_unary(self):
        return [tame(getattr(self.x, self.pick(UNARY))())]

    def do_binary(self):
        return [tame(getattr(self.x, self.pick(BINARY))(self.operand()))]

    do_another_binary = do_binary

    def do_in_place(self):
        name = self.pick("add_ sub_ mul_ copy_ fill_ clamp_min_ lt_ logical_or_")
        other = self.operand()
        other = other.clone() if torch.is_tensor(other) else other
        if torch.is_tensor(other) and not (
            self.x.is_floating_point() or self.x.dtype == torch.bool
        ):
            other = finite(other)  # a NaN as an integer differs between processors
        getattr(self.x, name)(other)
        self.x.copy_(tame(self.x.clone()))
        return []

    def do_ternary(self):
        x, y, z = self.x, self.operand(), self.operand()
        options = {
            "where": lambda: torch.where(self.like(x.shape) > 0, y, z),
            "clamp": lambda: x.clamp(y, z if torch.is_tensor(y) == torch.is_tensor(z) else None),
            "masked_fill": lambda: x.masked_fill(self.like(x.shape) > 0, self.pick(NUMBERS)),
            "addcmul": lambda: x.addcmul(y, z, value=self.pick(NUMBERS)),
            "alpha": lambda: self.pick([torch.sub, torch.rsub])(x, y, alpha=self.pick(NUMBERS)),
            "lerp": lambda: finite(x).lerp(self.typed(x.shape), self.pick(NUMBERS)),
            "threshold": lambda: F.threshold(x, self.pick(NUMBERS), self.pick(NUMBERS)),
        }
        return [tame(options[self.pick(list(options))]())]

    def do_division(self):
        x, by = finite(self.x), self.pick([1, 2, 4, -2, 0.5, 128])
        name = self.pick("remainder fmod floor_divide trunc floor pow")
        if name == "pow":
            return [tame(x ** self.pick([0, 1, 2, 3, 2.0]))]
        rounds = name in ("trunc", "floor")
        return [tame(x.div(by, rounding_mode=name) if rounds else getattr(x, name)(by))]

    def do_cast(self):
        dtype = self.pick(TYPES)
        exact = dtype.is_floating_point or dtype == torch.bool
        return [tame((self.x if exact else finite(self.x)).to(dtype))]

    def do_reduction(self):
        name, keep = self.pick("sum amax amin any all argmax argmin max min"), self.pick([0, 1]) > 0
        many = name in ("sum", "amax", "amin") and self.pick([0, 1])
        dims = [dim for dim in range(self.x.ndim) if self.pick([0, 1])] if many else self.dim
        result = getattr(self.x, name)(dims, keep)
        return list(map(tame, result if isinstance(result, tuple) else [result]))

    do_another_reduction = do_reduction

    def do_running_sum(self):
        return [tame(self.x.cumsum(self.dim))]

    def do_join(self):
        parts = [self.x, self.like(self.x.shape).expand_as(self.x), self.x[..., :0]]
        join = self.pick([torch.cat, torch.stack])
        dim = self.pick([self.dim, -1])
        return [tame(join(parts[: self.pick([1, 2, 2, 3])], dim))]

    def do_product(self):
        x = finite(self.x).to(self.pick(FLOATS))
        inner, columns = x.shape[-1], self.pick(SIZES)
        weight, bias = self.typed((columns, inner), x.dtype), self.typed((columns,), x.dtype)
        result = F.linear(x, weight, self.pick([bias, None]))
        return [
            tame(self.pick([result, result.relu(), result.t() if result.ndim == 2 else -result]))
        ]

    def do_gather(self):
        x, dim = self.x, self.dim
        size, count = x.shape[dim], self.pick(SIZES)
        options = {
            "select": lambda: x.index_select(dim, self.index((count,), size)),
            "gather": lambda: x.gather(dim, self.index(x.shape, size).long()),
            "wrapped": lambda: x.movedim(dim, -1)[..., self.index((count, 1), size) - size],
            "pair": lambda: x[self.index((count,), len(x)), ..., self.index((1,), x.shape[-1])],
        }
        return [options[self.pick(list(options))]()]

    def do_scatter(self):
        x, dim = self.pick([self.x, self.x.clone()]), self.dim
        size, source = x.shape[dim], self.typed(x.shape).clone()
        order = (torch.arange(size) + self.index((), size)) % size  # no place twice
        options = {
            "add": lambda: x.scatter_add_(dim, self.index(x.shape, size).long(), source),
            "index_add": lambda: x.index_add_(dim, self.index((size,), size), source),
            "copy": lambda: x.index_copy_(dim, order, source),
            "fill": lambda: x.scatter_(dim, self.index(x.shape, size).long(), self.pick(NUMBERS)),
            "put": lambda: x.index_put_((self.index((len(x),), len(x)),), source, accumulate=True),
        }
        options[self.pick(list(options))]()
        return [x.copy_(tame(x.clone()))]

    def do_inexact(self):
        x = tame(self.x.to(self.pick(FLOATS))) + 0.0  # without -0, whose sign a maximum may drop
        options = {
            "unary": lambda: getattr(x, self.pick(INEXACT))(),
            "activation": lambda: getattr(F, self.pick("gelu silu elu softplus mish"))(finite(x)),
            "divide": lambda: self.like(x.shape) / x,
            "along": lambda: getattr(x, self.pick("softmax log_softmax mean"))(self.dim),
            "norm": lambda: x.norm(self.pick([1, 2, torch.inf]), self.dim),
            "variance": lambda: x.var(self.dim, correction=0),
        }
        self.compared.append(options[self.pick(list(options))]())
        return []

    def do_gradient(self):
        dtype, columns = self.pick(FLOATS), self.pick(SIZES)
        x = finite(self.x).to(dtype).clone().requires_grad_()
        weight = self.typed((x.shape[-1], columns), dtype).clamp(-2, 2).requires_grad_()
        hidden = self.pick([F.relu, F.hardtanh, torch.abs])(x.clamp(-2, 2) @ weight)
        part = some_view(self.random, hidden)
        part = self.pick([part, part[self.index((3,), len(part))] if part.ndim else part])
        loss = (part * self.typed(part.shape, dtype).clamp(-2, 2)).sum()
        return list(map(tame, torch.autograd.grad(loss, [x, weight])))


def take(seed, values):
    step = Step(seed, values)
    new = getattr(step, step.kind)()
    values += [value for value in new if 0 < value.numel() <= 5000]
    return {f"{seed} {step.notes} {n}": value for n, value in enumerate(new + step.compared)}


def check(seed):
    choose = random.Random(seed)
    sizes = choose.choices(SIZES, k=2) + choose.choices(SIZES[:6])
    shapes = [choose.sample(sizes, choose.choice([0, 1, 2, 2, 2, 3, 3])) for _ in range(8)]
    types = choose.choices(FLOATS, k=3) + choose.choices(TYPES, k=len(shapes) - 3)

    def make_state():
        state = [torch.randint(-9, 10, shape).to(t) for shape, t in zip(shapes, types, strict=True)]
        special = torch.tensor([torch.nan, torch.nan, torch.inf, -torch.inf, -0.0, -2.5])
        for x in state:
            if x.is_floating_point():
                x.copy_(special[torch.randint(6, x.shape)].where(torch.rand(x.shape) < 0.2, x))
        return state

    values, seeds = make_state(), []
    while len(seeds) < LENGTH:
        with suppress(RuntimeError, TypeError, IndexError):  # PyTorch refuses these operands
            take(candidate := choose.getrandbits(32), values)
            seeds.append(candidate)

    def program(*state):
        values, results = list(state), {}
        for one in seeds:
            made = take(one, values)
            results |= made if one % 2 else {}  # what is no result can be inlined
        return {key: value.clone() for key, value in results.items()}

    assert_agrees(program, make_state)


def fuzz(examples):
    """Another seed is another program, so there is nothing to shrink."""
    limited = settings(max_examples=examples, phases=[Phase.generate])
    return lambda test: limited(given(seed=st.integers(0, 2**32))(test))


@fuzz(4)
def test_a_few_agree_with_eager(seed):
    check(seed)


@pytest.mark.slow
@fuzz(150)
def test_many_agree_with_eager(seed):
    check(seed)
