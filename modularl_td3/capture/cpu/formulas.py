"""Elementwise operations as C++. Operands come in the order of ATen's schema, already promoted."""

import math
from typing import Any

import torch

from modularl_td3.capture.cpu.steps import Expression, Formula

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "long long",
    torch.int32: "int",
    torch.int16: "short",
    torch.int8: "signed char",
    torch.uint8: "unsigned char",
    torch.bool: "bool",
}

# From the C library, with the number of their arguments.
LIBRARY_FUNCTIONS = {
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan"), 1),
    **dict.fromkeys(("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"), 1),
    **dict.fromkeys(("pow", "atan2", "fmod", "hypot"), 2),
}

PREDICATES = {
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "isnan": "{0} != {0}",
    "isinf": "absolute(double({0})) == __builtin_inf()",
    "isposinf": "{0} == __builtin_inf()",
    "isneginf": "{0} == -__builtin_inf()",
    "logical_not": "!{0}",
    "logical_and": "bool({0}) & bool({1})",
    "logical_or": "bool({0}) | bool({1})",
    "logical_xor": "bool({0}) ^ bool({1})",
}

ANY_TYPE = PREDICATES | {
    "add": "{0} + {2} * {1}",
    "sub": "{0} - {2} * {1}",
    "rsub": "{1} - {2} * {0}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "abs": "absolute({0})",
    "sign": "({0} > 0) - ({0} < 0)",
    "sgn": "({0} > 0) - ({0} < 0)",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "clamp_min": "maximum({0}, {1})",
    "clamp_max": "minimum({0}, {1})",
    "clamp": "minimum(maximum({0}, {1}), {2})",
    "hardtanh": "minimum(maximum({0}, {1}), {2})",
    "where": "{0} ? {1} : {2}",
    "masked_fill": "{1} ? {2} : {0}",
    "addcmul": "{0} + {3} * {1} * {2}",
    "relu": "{0} < 0 ? 0 : {0}",
    "threshold": "{0} <= {1} ? {2} : {0}",
    "threshold_backward": "{1} <= {2} ? 0 : {0}",
}

FLOATING = {
    **ANY_TYPE,
    **{name: name + ("({0})", "({0}, {1})")[n - 1] for name, n in LIBRARY_FUNCTIONS.items()},
    **{name: name + "({0})" for name in ("sqrt", "floor", "ceil", "trunc", "sigmoid")},
    "round": "nearbyint({0})",
    "div": "{0} / {1}",
    "div trunc": "trunc({0} / {1})",
    "remainder": "modulo({0}, {1})",
    "reciprocal": "1 / {0}",
    "rsqrt": "1 / sqrt({0})",
    "addcdiv": "{0} + {3} * {1} / {2}",
    "lerp": "lerp({0}, {1}, {2})",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "sigmoid_backward": "{0} * (1 - {1}) * {1}",
    "hardtanh_backward": "({1} <= {2}) | ({1} >= {3}) ? 0 : {0}",
    "leaky_relu": "{0} > 0 ? {0} : {0} * {1}",
    "hardshrink": "absolute({0}) <= {1} ? 0 : {0}",
    "silu": "{0} / (1 + exp(-{0}))",
    "softplus": "choose({0} * {1} > {2}, {0}, log1p(exp({0} * {1})) / {1})",
    "elu": "choose({0} > 0, {0} * {2}, expm1({0} * {3}) * ({1} * {2}))",
    "mish": "{0} * tanh(log1p(exp({0})))",
}

INTEGRAL = ANY_TYPE | {
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_not": "invert({0})",
    "bitwise_left_shift": "shift_left({0}, {1})",
    "bitwise_right_shift": "shift_right({0}, {1})",
    "lshift": "shift_left({0}, {1})",
    "rshift": "shift_right({0}, {1})",
}

# Only by a positive number: PyTorch raises an error for 0, where the processor would trap.
INTEGER_DIVISIONS = {
    "div trunc": "{0} / {1}",
    "div floor": "{0} / {1} - ({0} % {1} < 0)",
    "floor_divide": "{0} / {1} - ({0} % {1} < 0)",
    "fmod": "{0} % {1}",
    "remainder": "{0} % {1} + ({0} % {1} < 0 ? {1} : 0)",
}

POWERS: dict[float, str] = {1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}"}
FLOATING_POWERS = POWERS | {0.5: "sqrt({0})", -0.5: "1 / sqrt({0})", -1: "1 / {0}"}

REDUCTIONS = {
    "sum": "{0} + {1}",
    "prod": "{0} * {1}",
    "max": "maximum({0}, {1})",
    "min": "minimum({0}, {1})",
}


def template_for(name: str, dtype: torch.dtype, operands: list[Any]) -> str | None:
    """Return None for an operation that PyTorch has to run."""
    number = operands[-1] if operands and isinstance(operands[-1], int | float) else None
    powers = FLOATING_POWERS if dtype.is_floating_point else POWERS
    if name == "pow" and number is not None and number in powers:
        return powers[number]
    if dtype.is_floating_point:
        template = FLOATING.get(name)
    elif name in INTEGER_DIVISIONS and number is not None and 0 < number <= torch.iinfo(dtype).max:
        template = INTEGER_DIVISIONS[name]
    else:
        template = INTEGRAL.get(name)
    # An overload with a further operand, such as round's `decimals`, means something else.
    return template if template and f"{{{len(operands) - 1}}}" in template else None


def constant(value: float, dtype: torch.dtype) -> Formula:
    if not isinstance(value, float):
        text = f"{int(value)}ULL" if value >= 2**63 else f"{int(value)}LL"
        text = f"({value + 1}LL - 1)" if value == -(2**63) else text
    elif math.isfinite(value):
        text = repr(float(value))
    else:
        text = '__builtin_nan("")' if math.isnan(value) else "-" * (value < 0) + "__builtin_inf()"
    return Formula(text, dtype)


def cast(value: Expression, dtype: torch.dtype) -> Expression:
    if value.dtype == dtype:
        return value
    through_integer = value.dtype.is_floating_point and dtype == torch.uint8  # as PyTorch does
    return Formula("(long long){0}" if through_integer else "{0}", dtype, (value,))


def identity(reduction: str, dtype: torch.dtype) -> Formula:
    """The value from which a reduction starts."""
    if reduction in ("sum", "prod"):
        return constant(int(reduction == "prod"), dtype)
    if dtype.is_floating_point:
        return constant(math.inf if reduction == "min" else -math.inf, dtype)
    if dtype == torch.bool:
        return constant(reduction == "min", dtype)
    limits = torch.iinfo(dtype)
    return constant(limits.max if reduction == "min" else limits.min, dtype)
