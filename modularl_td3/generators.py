"""Keeping the global random generators' streams: from an env, after a detour, or on a move."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torchrl.checkpoint import GlobalRNGState

ON_THE_HOST = {"python", "numpy", "torch_cpu"}


def seed_everything(seed: int) -> None:
    """Some environments draw from Python's or NumPy's global generator."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Whatever the block draws or seeds, the run's random numbers go on as without it."""
    before = GlobalRNGState().state_dict()
    try:
        yield
    finally:
        GlobalRNGState().load_state_dict(before)


def restore_generators(saved: dict[str, Any], *, then: torch.device, now: torch.device) -> None:
    """The run's GPU takes over the stream of the one that it was saved on."""
    kept = (ON_THE_HOST | {f"torch_{now.type}"}) - {"torch_cuda"}
    GlobalRNGState().load_state_dict({name: saved[name] for name in kept if name in saved})
    if then.type == now.type == "cuda":
        states = saved["torch_cuda"]  # one for each GPU that was visible
        unnamed = now.index if now.index < len(states) else 0  # "cuda" is the current one
        torch.cuda.set_rng_state(states[unnamed if then.index is None else then.index], now)


class OwnGenerators:
    """Within its blocks, PyTorch's generators run on an env's own streams, which it may seed."""

    def __init__(self, device: torch.device, *, enabled: bool) -> None:
        self._generators = [torch.default_generator] if enabled else []
        if enabled and device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index or 0])
        seed = zlib.crc32(torch.get_rng_state().numpy().data)  # so that the run's seed fixes it
        self._other = [
            torch.Generator(one.device).manual_seed(seed).get_state() for one in self._generators
        ]
        self._others: Any = None  # NumPy's and Python's

    def __enter__(self, *_: object) -> None:
        for index, generator in enumerate(self._generators):
            state, self._other[index] = self._other[index], generator.get_state()
            generator.set_state(state)

    __exit__ = __enter__

    @contextmanager
    def numpy_and_python(self) -> Iterator[None]:
        """Do so for NumPy's and Python's, which cost more to swap, around a whole batch."""
        self._swap_others()
        try:
            yield
        finally:
            self._swap_others()

    def _swap_others(self) -> None:
        if self._generators:
            now = np.random.get_state(), random.getstate()
            other, self._others = self._others or now, now
            np.random.set_state(other[0])
            random.setstate(other[1])
