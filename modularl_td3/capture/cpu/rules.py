"""The steps of the basic operations. A rule gets the sample run's result and all the arguments.

It returns `NotImplemented` to leave a case to PyTorch.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from modularl_td3.capture.cpu.builder import Builder
from modularl_td3.capture.cpu.formulas import PREDICATES, constant, template_for
from modularl_td3.capture.cpu.layouts import broadcast
from modularl_td3.capture.cpu.steps import Formula, LoopNest, Matmul, Store, TorchCall, View

Arguments = dict[str, Any]
Rule = Callable[[Builder, Tensor, Arguments], Any]

MASKS = ("condition", "mask")  # the arguments that keep their type


def elementwise(name: str, builder: Builder, result: Tensor, given: Arguments) -> Any:
    if name == "clamp" and (given["min"] is None or given["max"] is None):
        name = "clamp_max" if given["min"] is None else "clamp_min"
    name = " ".join([name, *(value for value in given.values() if isinstance(value, str))])
    given = {key: v for key, v in given.items() if not isinstance(v, str | None)}
    if not all(isinstance(value, Tensor | int | float) for value in given.values()):
        return NotImplemented

    operands, dtype = list(given.values()), result.dtype
    if name in PREDICATES:
        dtype = torch.result_type(operands[0], operands[-1])
    elif result is operands[0] and name != "masked_fill":  # in place, perhaps from a wider type
        types = [torch.result_type(result, v) for v in operands if isinstance(v, Tensor)]
        dtype = reduce(torch.promote_types, types)
    if name.startswith("logical"):
        dtype = torch.bool
    template = template_for(name, dtype, operands)
    if template is None:
        return NotImplemented
    values = tuple(
        builder.operand(value, torch.bool if key in MASKS else dtype, result.shape)
        for key, value in given.items()
    )
    builder.assign(result, Formula(template, torch.bool if name in PREDICATES else dtype, values))


def _copy(source: str | int, builder: Builder, result: Tensor, given: Arguments) -> None:
    """Fill the result from the argument of that name, or with that number."""
    value = given[source] if isinstance(source, str) else source
    builder.assign(result, builder.operand(value, result.dtype, result.shape))


def _arange(builder: Builder, result: Tensor, given: Arguments) -> None:
    start, step = given.get("start", 0), given.get("step", 1)
    dtype = torch.float64 if result.is_floating_point() else torch.int64
    position = View(None, torch.int64, tuple(result.shape), (1,))
    operands = (constant(start, dtype), constant(step, dtype), position)
    builder.assign(result, Formula("{0} + {1} * {2}", dtype, operands))


def _join(builder: Builder, result: Tensor, given: Arguments) -> None:
    dim, start = given["dim"], 0
    for part in given["tensors"]:
        if part.numel():
            stacked = part.ndim < result.ndim
            length = 1 if stacked else part.shape[dim]
            place = result.select(dim, start) if stacked else result.narrow(dim, start, length)
            builder.store(builder.view(place), builder.operand(part, result.dtype, part.shape))
            start += length


def _reduce(reduction: str, builder: Builder, result: Tensor, given: Arguments) -> Any:
    source, dims = given["self"], given.get("dim")
    if "other" in given:  # the elementwise overloads of max and min
        return NotImplemented
    dims = [dims] if isinstance(dims, int) else dims or range(source.ndim)
    dims = [dim % source.ndim for dim in dims if source.ndim]
    value = builder.operand(source, result.dtype, source.shape)
    builder.reduce(builder.view(result), reduction, value, tuple(source.shape), dims)


def _truth(reduction: str, builder: Builder, result: Tensor, given: Arguments) -> Any:
    if result.dtype != torch.bool or given.get("dim") == []:
        return NotImplemented
    return _reduce(reduction, builder, result, given)


def _cumsum(builder: Builder, result: Tensor, given: Arguments) -> None:
    shape = tuple(result.shape)
    if not shape or shape[given["dim"]] == 1:
        return _copy("self", builder, result, given)
    lines = tuple(1 if dim == given["dim"] % len(shape) else n for dim, n in enumerate(shape))
    totals = broadcast(builder.temporary(result.dtype, lines), shape)
    value = builder.operand(given["self"], result.dtype, shape)
    stores = [Store(totals, value), Store(builder.view(result), value)]
    builder.steps.append(LoopNest(shape, stores, "sum"))


def _multiply(builder: Builder, result: Tensor, given: Arguments) -> Any:
    stacks = [t if t.ndim == 3 else t[None] for t in (result, given["self"], given["mat2"])]
    out, left, right = stacks
    shape = (*out.shape, left.shape[-1])  # stack, rows, columns, inner
    if 1 in shape[1:]:  # with a vector, loops are quicker
        factors = (left[:, :, None], right.mT[:, None])
        operands = tuple(builder.operand(factor, result.dtype, shape) for factor in factors)
        terms = Formula("{0} * {1}", result.dtype, operands)
        builder.reduce(builder.view(out), "sum", terms, shape, [3])
    elif result.dtype == torch.float32 and result.is_contiguous():
        views = [broadcast(builder.view(tensor), tuple(tensor.shape)) for tensor in stacks]
        builder.steps.append(Matmul(views[0], views[1], views[2]))
    else:
        return NotImplemented


def _multiply_windows(builder: Builder, result: Tensor, given: Arguments) -> None:
    out, left, right = map(builder.view, (result, given["left"], given["right"]))
    out, right = (broadcast(view, view.shape) for view in (out, right))
    builder.steps.append(Matmul(out, left, right, row_dims=given["row_dims"]))


def _draw(fill: Callable[..., Any], builder: Builder, result: Tensor, given: Arguments) -> Any:
    """PyTorch draws, straight into the buffer, as it does into a new tensor."""
    limits = (given.get("low", 0), given["high"]) if "high" in given else ()
    if any(isinstance(limit, Tensor) for limit in limits):
        return NotImplemented
    target = builder.view(result)
    options = {"generator": given["generator"]} if given.get("generator") else {}
    builder.steps.append(
        TorchCall(fill, (target, *limits), options, [], [target], fills_new_buffer=True)
    )


def _nothing(builder: Builder, result: Tensor, given: Arguments) -> None:
    pass


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, Rule] = {
    **_each("empty empty_like empty_strided new_empty new_empty_strided", _nothing),
    **_each("clone _to_copy lift_fresh_copy", partial(_copy, "self")),
    **_each("zeros zeros_like new_zeros zero_", partial(_copy, 0)),
    **_each("ones ones_like new_ones", partial(_copy, 1)),
    **_each("full full_like new_full", partial(_copy, "fill_value")),
    **_each("fill fill_", partial(_copy, "value")),
    **_each("copy copy_", partial(_copy, "src")),
    "scalar_tensor": partial(_copy, "s"),
    "arange": _arange,
    **_each("cat stack", _join),
    "sum": partial(_reduce, "sum"),
    "prod": partial(_reduce, "prod"),
    **_each("amax max", partial(_reduce, "max")),
    **_each("amin min", partial(_reduce, "min")),
    "any": partial(_truth, "max"),
    "all": partial(_truth, "min"),
    "cumsum": _cumsum,
    **_each("mm bmm", _multiply),
    "modularl_td3::window_product": _multiply_windows,
    **_each("randn randn_like", partial(_draw, Tensor.normal_)),
    **_each("rand rand_like", partial(_draw, Tensor.uniform_)),
    **_each("randint randint_like", partial(_draw, Tensor.random_)),
}
