"""A compiled step: lists of kernel calls on fixed buffers, with PyTorch's calls between them."""

import ctypes
import math
import threading
from collections.abc import Callable
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modularl_td3.capture.cpu.arena import place
from modularl_td3.capture.cpu.contention import ThreadChoice
from modularl_td3.capture.cpu.kernels import Kernel
from modularl_td3.capture.cpu.libraries import Functions
from modularl_td3.capture.cpu.lowering import Lowered, map_leaves
from modularl_td3.capture.cpu.schedule import (
    Part,
    Size,
    lanes,
    predecessors,
    schedule,
    writes_state,
)
from modularl_td3.capture.cpu.steps import LoopNest, Matmul, Step, TorchCall, View, buffers
from modularl_td3.capture.trace import as_traced
from modularl_td3.internals import pytorch

TASK_ROWS, TASK_COLUMNS = 384, 64  # as in `products.cpp`
LEAST_WORK_FOR_A_TEAM = 1 << 22  # of a list
MOST_THREADS = 64
PART_WORDS = 32  # the size of a `Part` in `runtime.cpp`


class Work(NamedTuple):
    """A step as C calls it."""

    function: int
    arguments: np.ndarray
    size: Size
    tables: tuple[np.ndarray, ...] = ()  # which the arguments point to


class Executor:
    def __init__(self, lowered: Lowered, kernels: dict[Step, Kernel], functions: Functions) -> None:
        self._lowered, self._kernels, self._functions = lowered, kernels, functions
        uses = [
            buffers(kernels[step].addresses if step in kernels else step.reads() + step.writes())
            for step in lowered.steps
        ]
        order = list(predecessors(lowered.steps))
        found = lanes(lowered.steps, [direct for direct, _ in order])
        self._lanes = dict(zip(lowered.steps, found, strict=True))
        self._offsets, size = place(
            [buffers(lowered.arguments), *uses, buffers(lowered.results)],
            [0, *(bits << 1 | 1 for _, bits in order), 0],
            [None, *found, None],
        )
        outside = {buffer for used in uses for buffer in used}
        self._sizes = {b.storage: b.nbytes for b in outside if b.storage is not None}
        with torch.inference_mode(False):
            self._arena = torch.zeros(size, dtype=torch.uint8, device="cpu").untyped_storage()
        self._lock = threading.Lock()  # there is one set of buffers
        self._bind()

    def run(self, arguments: list[Tensor]) -> list[Tensor]:
        if list(map(torch.UntypedStorage.data_ptr, self._sizes)) != self._addresses:
            self._bind()  # as after `share_memory_`
        return self.repeat(arguments)

    def repeat(self, arguments: list[Tensor]) -> list[Tensor]:
        """Run without checking that the state is still where it was."""
        with self._lock:
            if arguments:
                sources = [t.detach() if t.requires_grad else t for t in arguments]
                pytorch.copy_each(self._arguments, sources)
            for action in self._actions:
                action()
            return [result.clone() for result in self._results]

    @torch.inference_mode(False)
    def _bind(self) -> None:
        if any(storage.nbytes() < size for storage, size in self._sizes.items()):
            raise RuntimeError("The memory of a tensor that a compiled step uses was freed.")
        self._addresses = [storage.data_ptr() for storage in self._sizes]
        self._arguments = [self._tensor(view) for view in self._lowered.arguments]
        self._results = [self._tensor(view) for view in self._lowered.results]
        actions: list[Callable[[], object]] = []
        for foreign, group in groupby(
            self._lowered.steps, lambda step: isinstance(step, TorchCall)
        ):
            steps = list(group)
            actions += map(self._call, steps) if foreign else [self._list(steps)]
        self._actions = actions

    def _call(self, call: Any) -> Callable[[], object]:
        args, kwargs = map_leaves((call.args, call.kwargs), View, self._tensor)
        function = partial(call.function, *args, **kwargs)
        places = {position: self._tensor(view) for position, view in call.results.items()}

        def call_and_keep() -> None:
            with as_traced():
                results = pytorch.tensors(function())
            for position, tensor in places.items():
                tensor.copy_(results[position])

        return call_and_keep if places else function

    def _list(self, steps: list[Any]) -> Callable[[], None]:
        works = [self._loop(s) if isinstance(s, LoopNest) else self._product(s) for s in steps]
        is_long = sum(work.size.work for work in works) >= LEAST_WORK_FOR_A_TEAM
        prepared, choice = cache(partial(self._prepare, steps, works)), ThreadChoice()

        def run() -> None:
            if is_long and (threads := torch.get_num_threads()) > 1:
                execute, parts, _ = prepared(threads := choice.start(threads))
                failed = execute()
                choice.stop(threads)
            else:
                execute, parts, _ = prepared(1)
                failed = execute()
            if failed >= 0:
                raise IndexError(steps[parts[failed].step].fault)

        return run

    def _prepare(self, steps: list[Any], works: list[Work], threads: int) -> tuple:
        """Return the call that runs the steps on so many threads, its parts and what it reads."""
        threads, sizes = min(threads, MOST_THREADS), [work.size for work in works]
        parts = [Part(step, 0, size.tasks) for step, size in enumerate(sizes)]
        if threads > 1:
            order = predecessors(steps, lambda buffer: self._offsets.get(buffer, buffer))
            parts = schedule(sizes, [direct for direct, _ in order], threads)
        table = torch.zeros(len(parts), PART_WORDS, dtype=torch.int64, device="cpu").numpy()
        waits = [np.array([*part.waits, -1], np.int64) for part in parts]
        for row, (step, begin, end, thread, _), others in zip(table, parts, waits, strict=True):
            checks = end and getattr(steps[step], "fault", None)
            fault = self._address(steps[step].writes()[0]) if checks else 0
            call = works[step].function, works[step].arguments.ctypes.data, begin, end
            row[:7] = *call, fault, thread, others.ctypes.data
        start = ctypes.c_void_p(table.ctypes.data)
        return partial(self._functions.execute, start, len(parts), threads), parts, (table, waits)

    def _loop(self, loop: Any) -> Work:
        kernel = self._kernels[loop]
        addresses = np.array([self._address(view) for view in kernel.addresses], np.int64)
        size = Size(kernel.tasks, kernel.grain, kernel.work, self._lanes[loop], writes_state(loop))
        return Work(self._functions.kernels[kernel.body], addresses, size)

    def _product(self, product: Matmul) -> Work:
        left, split = product.left, 1 + product.row_dims
        tables: tuple[np.ndarray, ...] = ()
        if product.row_dims:
            tables = _places(left, slice(1, split)), _places(left, slice(split, None))
            left = left._replace(strides=(left.strides[0], 0, 0))
        numbers: list[int] = []
        for view in (product.out, left, product.right, product.bias, product.gate):
            numbers += [0] * 4 if view is None else [self._address(view), *view.strides]
        (count, rows, columns), inner = product.out.shape, product.right.shape[1]
        numbers += [rows, columns, inner, product.relu]
        numbers += [table.ctypes.data for table in tables] or [0, 0]
        tasks = count * math.ceil(rows / TASK_ROWS) * math.ceil(columns / TASK_COLUMNS)
        size = Size(tasks, 1, count * rows * max(columns, 16) * (inner + 8), self._lanes[product])
        return Work(self._functions.multiply, np.array(numbers, np.int64), size, tables)

    def _locate(self, view: View) -> tuple[torch.UntypedStorage, int]:
        """Return the view's storage, and the byte at which it starts there."""
        assert view.buffer is not None
        start = view.offset * view.dtype.itemsize
        if view.buffer.storage is not None:
            return view.buffer.storage, start
        return self._arena, self._offsets[view.buffer] + start

    def _address(self, view: View) -> int:
        storage, start = self._locate(view)
        return storage.data_ptr() + start

    def _tensor(self, view: View) -> Tensor:
        storage, start = self._locate(view)
        tensor = torch.empty(0, dtype=view.dtype, device="cpu")
        return tensor.set_(storage, start // view.dtype.itemsize, view.shape, view.strides)


def _places(view: View, dims: slice) -> np.ndarray:
    """The offset of each index of these dimensions."""
    places = np.zeros(1, np.int64)
    for size, stride in zip(view.shape[dims], view.strides[dims], strict=True):
        places = np.add.outer(places, np.arange(size) * stride).ravel()
    return places
