"""Watches a step run, so that it can be undone, and notices what a graph could not repeat."""

import os
import random
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from modularl_td3.capture.threads import InThisThread
from modularl_td3.internals import pytorch
from modularl_td3.internals.pytorch import storage_id, tensors

UNDISPATCHED_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
PLUMBING = tuple(f"{Path(f).parent}{os.sep}" for f in (torch.__file__, pytorch.__file__, __file__))


class Recording:
    """What a step did to the tensors and random streams that were there before it."""

    def __init__(self) -> None:
        self.obstacle: str | None = None  # why the step cannot be frozen into a graph
        self._created: set[int] = set()
        self._overwritten: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._streams: dict[torch.Generator, Tensor] = {}
        self._left_at: dict[torch.Generator, Tensor] = {}  # their states after our last draw

    def wrote(self, tensor: Tensor) -> bool:
        return storage_id(tensor) in self._overwritten

    def undo(self) -> None:
        """Put values and random streams back. May be called again after another such step."""
        with pytorch.unintercepted():
            for storage, original in self._overwritten.values():
                storage.copy_(original)
        for generator, state in self._streams.items():
            generator.set_state(state)

    def spare_shared_streams(self) -> None:
        """Never rewind past another thread's draw: it would get the same numbers again."""
        for generator, left_at in self._left_at.items():
            with pytorch.unintercepted():
                if not torch.equal(generator.get_state(), left_at):
                    self._streams.pop(generator, None)

    def note_host_read(self) -> None:
        if self.obstacle is None:
            stack = traceback.extract_stack()
            frame = next(f for f in reversed(stack) if not f.filename.startswith(PLUMBING))
            self.obstacle = (
                f"it depends on a tensor's values in Python at {frame.filename}:{frame.lineno} "
                "(use torch.where in place of a branch or a boolean index)"
            )

    def run(self, operation: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        given = pytorch.arguments(operation, args, kwargs)
        if _reads_values(operation, given):
            self.note_host_read()
        draws = torch.Tag.nondeterministic_seeded in operation.tags
        if draws:
            self._keep_streams(given.get("generator"))
        for tensor in pytorch.written(operation, given):
            identity = storage_id(tensor)
            if identity not in self._created and identity not in self._overwritten:
                storage = tensor.untyped_storage()
                with pytorch.unintercepted():  # or a tracer would record the copy
                    self._overwritten[identity] = (storage, storage.clone())

        result = operation(*args, **kwargs)
        if draws:
            self._left_at = {generator: generator.get_state() for generator in self._left_at}
        self._created |= set(map(storage_id, tensors(result))) - set(
            map(storage_id, tensors(given))
        )
        return result

    def _keep_streams(self, given: torch.Generator | None) -> None:
        self.spare_shared_streams()
        for generator in (given, torch.default_generator, *torch.cuda.default_generators):
            if generator is not None and generator not in self._left_at:
                self._streams[generator] = self._left_at[generator] = generator.get_state()


@contextmanager
def record() -> Iterator[Recording]:
    """Record the block. If it raises, what it did is undone."""
    recording = Recording()
    host_streams = _host_streams()
    try:
        with _Functions(recording), pytorch.intercept(recording.run):
            yield recording
    except BaseException:
        recording.spare_shared_streams()
        recording.undo()
        raise
    recording.spare_shared_streams()
    if _host_streams() != host_streams:
        recording.obstacle = "it draws from Python's or NumPy's random numbers (use torch's)"


@contextmanager
def as_if_compiling() -> Iterator[None]:
    """Send libraries down the paths that they keep for `torch.compile`, which read no values."""
    compiling, validating = before = pytorch.tracing_flags()
    pytorch.set_tracing_flags(
        InThisThread(True, elsewhere=compiling), InThisThread(False, elsewhere=validating)
    )
    torch.clear_autocast_cache()  # a cached cast of a weight would be taken for a constant
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        pytorch.set_tracing_flags(*before)


class _Functions(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in UNDISPATCHED_READS:
            self._recording.note_host_read()
        return func(*args, **(kwargs or {}))


def _reads_values(operation: Any, given: dict[str, Any]) -> bool:
    if operation is torch.ops.aten.index.Tensor:  # tagged as dynamic, but only a mask makes it so
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors(given["indices"]))
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags}
    )


def _host_streams() -> tuple:
    return random.getstate(), repr(np.random.get_state(legacy=False))
