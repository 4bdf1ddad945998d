"""Restoring the global random generators on a machine with other GPUs, or with none."""

from typing import Any

import torch
from torchrl.checkpoint import GlobalRNGState

ON_THE_HOST = {"python", "numpy", "torch_cpu"}


def restore_generators(saved: dict[str, Any], *, then: torch.device, now: torch.device) -> None:
    """The run's GPU takes over the stream of the one that it was saved on."""
    kept = (ON_THE_HOST | {f"torch_{now.type}"}) - {"torch_cuda"}
    GlobalRNGState().load_state_dict({name: saved[name] for name in kept if name in saved})
    if then.type == now.type == "cuda":
        states = saved["torch_cuda"]  # one for each GPU that was visible
        unnamed = now.index if now.index < len(states) else 0  # "cuda" is the current one
        torch.cuda.set_rng_state(states[unnamed if then.index is None else then.index], now)
