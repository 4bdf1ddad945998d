"""Putting the global random generators back: after a detour, or on another machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torchrl.checkpoint import GlobalRNGState

ON_THE_HOST = {"python", "numpy", "torch_cpu"}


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
