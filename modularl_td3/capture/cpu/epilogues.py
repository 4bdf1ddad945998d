"""Fits a matrix multiplication to the loops that read it, by doing their work or by transposing."""

from dataclasses import replace

from modularl_td3.capture.cpu.formulas import ANY_TYPE, constant
from modularl_td3.capture.cpu.inlining import accesses, without_dead_steps
from modularl_td3.capture.cpu.layouts import (
    broadcast,
    dense_strides,
    permuted,
    seen_through,
    simplified,
)
from modularl_td3.capture.cpu.steps import (
    Expression,
    Formula,
    LoopNest,
    Matmul,
    Step,
    View,
    buffers,
    substitute,
)

TRANSPOSED = [0, 2, 1]
NARROW = 32  # columns: two of the widest vectors


def with_epilogues(steps: list[Step]) -> list[Step]:
    steps = list(steps)
    readers, writers = accesses(steps)
    for position, product in [(n, s) for n, s in enumerate(steps) if isinstance(s, Matmul)]:
        (buffer,) = buffers(product.writes())
        if not buffer.temporary or len(writers[buffer]) > 1:
            continue
        first, *others = readers[buffer]
        # It would take the loop's place, where its own operands have to be unchanged.
        sources = buffers(product.reads())
        movable = not any(position < w <= first for source in sources for w in writers[source])
        if movable and not others and (merged := _absorb(product, steps[first])):
            steps[first] = merged
        elif not product.row_dims:
            _transpose_for(readers[buffer], steps, position, product)
    return [_widest(s) if isinstance(s, Matmul) else s for s in without_dead_steps(steps)]


def _widest(product: Matmul) -> Matmul:
    """The kernel's vectors run along rows, so it does better on the transpose of a narrow one."""
    _, rows, columns = product.out.shape
    if columns >= NARROW or columns == NARROW // 2 or rows <= columns or product.row_dims:
        return product
    out, left, right, bias, gate = (
        view and permuted(view, TRANSPOSED)
        for view in (product.out, product.left, product.right, product.bias, product.gate)
    )
    return Matmul(out, right, left, bias, product.relu, gate)  # type: ignore[arg-type]


def _absorb(product: Matmul, loop: Step) -> Matmul | None:
    if not isinstance(loop, LoopNest) or not loop.elementwise:
        return None
    ((target, value),), out = loop.stores, product.out
    whole = target.distinct == out.distinct and target.strides == dense_strides(loop.shape)
    if not whole or target.dtype != out.dtype or target.shift is not None:
        return None
    own = target._replace(buffer=out.buffer, offset=out.offset)  # the product, as the loop sees it
    merged = replace(product, out=out._replace(buffer=target.buffer, offset=target.offset))

    def operand(expression: Expression) -> View | None:
        """A view with contiguous rows, in the product's shape."""
        change = seen_through(own, out)
        if change is None or not isinstance(expression, View) or expression.shift is not None:
            return None
        view = change(expression)
        separate = view.buffer not in (None, out.buffer, target.buffer)
        return view if separate and view.strides[2] == 1 else None

    if operands := _match(value, "relu"):
        merged.relu, value = True, operands[0]
    elif (operands := _match(value, "threshold_backward")) and _is(operands[2], 0):
        merged.gate, value = operand(operands[1]), operands[0]
        if merged.gate is None:
            return None
    if (operands := _match(value, "add")) and _is(operands[2], 1):
        value, bias = operands[:2] if operands[0] == own else operands[1::-1]
        merged.bias = operand(bias)
        if merged.bias is None:
            return None
    return merged if value == own else None


def _match(value: Expression, name: str) -> tuple | None:
    if isinstance(value, Formula) and value.template == ANY_TYPE[name]:
        return value.operands
    return None


def _is(value: Expression, number: int) -> bool:
    return value in (constant(number, value.dtype), constant(float(number), value.dtype))


def _transpose_for(readers: list[int], steps: list[Step], position: int, product: Matmul) -> None:
    """Compute the transpose if all its readers go down its columns, as with stacked gradients."""
    out = product.out
    shape = permuted(out, TRANSPOSED).shape
    flipped = broadcast(out._replace(shape=shape, strides=dense_strides(shape)), shape)
    changed = {}
    for place in readers:
        loop = steps[place]
        if not isinstance(loop, LoopNest) or not loop.shape:
            return
        moved = {}
        for view in (view for view in loop.reads() if view.buffer is out.buffer):
            change = seen_through(out, view)
            if change is None or view.strides[-1] != out.strides[1]:
                return
            moved[view] = substitute(permuted(flipped, TRANSPOSED), change)
        changed[place] = simplified(loop.with_views(loop.shape, lambda v, m=moved: m.get(v, v)))  # type: ignore[misc]
    left, right = permuted(product.right, TRANSPOSED), permuted(product.left, TRANSPOSED)
    steps[position] = Matmul(flipped, left, right)
    for place, loop in changed.items():
        steps[place] = loop
