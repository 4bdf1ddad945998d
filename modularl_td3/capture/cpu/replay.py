"""A compiled step: lists of kernel calls on fixed buffers, with PyTorch's calls between them."""

import ctypes
import math
import threading
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modularl_td3.capture.cpu.arena import place
from modularl_td3.capture.cpu.kernels import Kernel
from modularl_td3.capture.cpu.libraries import Functions
from modularl_td3.capture.cpu.lowering import Lowered, map_leaves
from modularl_td3.capture.cpu.steps import Call, Loop, Product, Step, View, buffers
from modularl_td3.capture.trace import as_traced
from modularl_td3.internals import pytorch

TASK_ROWS, TASK_COLUMNS = 384, 64  # as in `products.cpp`
MULTIPLY_ADDS_PER_OPERATION = 4  # what a matmul does in the time of a loop's operation
LEAST_WORK_FOR_A_TEAM = 1 << 20  # of a list
LEAST_WORK_TO_SHARE = 1 << 14  # of a step, once there is a team


class Replay:
    def __init__(self, lowered: Lowered, kernels: dict[Step, Kernel], functions: Functions) -> None:
        self._lowered, self._kernels, self._functions = lowered, kernels, functions
        uses = [
            buffers(kernels[step].addresses if step in kernels else step.reads() + step.writes())
            for step in lowered.steps
        ]
        self._offsets, size = place([buffers(lowered.arguments), *uses, buffers(lowered.results)])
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
        for foreign, group in groupby(self._lowered.steps, lambda step: isinstance(step, Call)):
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
        rows, arguments, shared_work = [], [], 0
        for step in steps:
            describe = self._loop if isinstance(step, Loop) else self._product
            function, numbers, tasks, grain, work = describe(step)
            arguments.append(np.array(numbers, np.int64))
            shared = tasks > grain and work >= LEAST_WORK_TO_SHARE
            shared_work += work * shared
            fault = self._address(step.writes()[0]) if getattr(step, "fault", None) else 0
            rows.append(
                (function, arguments[-1].ctypes.data, tasks, grain * shared, fault, 0, 0, 0)
            )
        table = np.array(rows, np.int64)  # of `Step` in `runtime.cpp`
        replay = partial(self._functions.replay, ctypes.c_void_p(table.ctypes.data), len(rows))
        threads = torch.get_num_threads if shared_work >= LEAST_WORK_FOR_A_TEAM else lambda: 1

        def run(alive: object = (table, arguments)) -> None:
            if (failed := replay(threads())) >= 0:
                raise IndexError(steps[failed].fault)

        return run

    def _loop(self, loop: Any) -> tuple[int, list[int], int, int, int]:
        kernel = self._kernels[loop]
        addresses = [self._address(view) for view in kernel.addresses]
        function = self._functions.kernels[kernel.body]
        return function, addresses, kernel.tasks, kernel.grain, kernel.work

    def _product(self, product: Product) -> tuple[int, list[int], int, int, int]:
        numbers: list[int] = []
        for view in (product.out, product.left, product.right, product.bias, product.gate):
            numbers += [0] * 4 if view is None else [self._address(view), *view.strides]
        (count, rows, columns), inner = product.out.shape, product.left.shape[2]
        numbers += [rows, columns, inner, product.relu]
        tasks = count * math.ceil(rows / TASK_ROWS) * math.ceil(columns / TASK_COLUMNS)
        work = count * rows * max(columns, 16) * (inner + 8) // MULTIPLY_ADDS_PER_OPERATION
        return self._functions.multiply, numbers, tasks, 1, work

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
