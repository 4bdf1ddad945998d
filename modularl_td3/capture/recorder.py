"""Watches a step run, so that it can be undone, and notices what a graph could not repeat."""

import os
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from modularl_td3 import devices
from modularl_td3.internals import pytorch
from modularl_td3.internals.pytorch import storage_id, tensors

UNDISPATCHED_READS = {
    *(Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__),
    *(Tensor.__float__, Tensor.__int__, Tensor.__index__),
}
CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
SPLITS = {torch.tensor_split, Tensor.tensor_split}
BRANCH_FIX = "use torch.where in place of a branch or a boolean index"
RESEEDING = "it sets the state of a random generator, as checkpointing or seeding does"
PLUMBING = tuple(f"{Path(f).parent}{os.sep}" for f in (torch.__file__, pytorch.__file__, __file__))


class Recorder:
    """What a step did to the tensors and random streams that were there before it."""

    def __init__(self) -> None:
        self.obstacle: str | None = None  # why the step cannot be frozen into a graph
        self._created: set[int] = set()
        self._overwritten: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._streams: dict[torch.Generator, Tensor] = {}
        self._left_at: dict[torch.Generator, Tensor] = {}  # their states after our last draw
        self._passed = [torch.default_generator.get_state()]  # the states before each draw

    def wrote(self, tensor: Tensor) -> bool:
        return storage_id(tensor) in self._overwritten

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notice the reads of values that reach no operation. Operations go through `run`."""
        try:
            with _Functions(self):
                yield
        finally:
            self.spare_shared_streams()

    def note(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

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
                if torch.equal(state := generator.get_state(), left_at):
                    continue
                rewound = any(torch.equal(state, passed) for passed in self._passed)
                if rewound or _is_fresh(generator):
                    self.note(RESEEDING)  # a thread only ever goes on
                else:
                    self._streams.pop(generator, None)

    def note_synchronisation(self, fix: str = BRANCH_FIX) -> None:
        if self.obstacle is None:
            stack = traceback.extract_stack()
            frame = next(f for f in reversed(stack) if not f.filename.startswith(PLUMBING))
            self.obstacle = (
                f"it depends on a tensor's values in Python at {frame.filename}:{frame.lineno} "
                f"({fix})"
            )

    def run(
        self, operation: Any, args: tuple, kwargs: dict[str, Any], given: dict[str, Any]
    ) -> Any:
        """`given` has all arguments by name."""
        if _reads_values(operation, given):
            self.note_synchronisation()
        elif (fix := pytorch.WAIT_ON_A_GPU.get(pytorch.name(operation))) and any(
            devices.is_accelerator(tensor.device) for tensor in tensors(given)
        ):
            self.note_synchronisation(fix)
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
        inputs = set(map(storage_id, tensors(given)))
        self._created |= set(map(storage_id, tensors(result))) - inputs
        return result

    def _keep_streams(self, given: torch.Generator | None) -> None:
        self.spare_shared_streams()
        if not self._left_at and _is_fresh(torch.default_generator, since=self._passed[0]):
            self.note(RESEEDING)
        for generator in (given, torch.default_generator, *torch.cuda.default_generators):
            if generator is not None and generator not in self._left_at:
                self._streams[generator] = self._left_at[generator] = generator.get_state()
        self._passed += self._left_at.values()


@contextmanager
def as_if_compiling() -> Iterator[None]:
    """Send libraries down the paths that they keep for `torch.compile`, which read no values."""
    torch.clear_autocast_cache()  # a cached cast of a weight would be taken for a constant
    try:
        with pytorch.compiling(), pytorch.without_validation(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Using lock_\(\) inside a compiled graph")
            yield
    finally:
        torch.clear_autocast_cache()


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        if func in CONSTRUCTORS and tensors([one for one in given if not torch.is_tensor(one)]):
            self._recorder.note_synchronisation("use torch.stack to join tensors")
        elif func in UNDISPATCHED_READS or (func in SPLITS and len(tensors(given)) > 1):
            self._recorder.note_synchronisation()
        return func(*args, **(kwargs or {}))


def _reads_values(operation: Any, given: dict[str, Any]) -> bool:
    if operation is torch.ops.aten.index.Tensor:  # tagged as dynamic, but only a mask makes it so
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors(given["indices"]))
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags}
    )


def _is_fresh(generator: torch.Generator, since: Tensor | None = None) -> bool:
    """Whether it has just been seeded, and no longer has the state `since`."""
    with pytorch.unintercepted():
        state = generator.get_state()
        fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed()).get_state()
        return torch.equal(state, fresh) and (since is None or not torch.equal(state, since))
