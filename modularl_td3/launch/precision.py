"""PyTorch's global settings that a run depends on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from modularl_td3.errors import InputError


def require_usual_defaults() -> None:
    """Environments, replay and the stored formats all count on these."""
    for name, value, usual in (
        ("dtype", torch.get_default_dtype(), torch.float32),
        ("device", torch.get_default_device().type, "cpu"),
    ):
        if value != usual:
            raise InputError(
                f"PyTorch's default {name} is {value}, but a run needs it to be {usual}. Call "
                f"torch.set_default_{name}({usual!r}) first"
                + (", and give the run its device=." if name == "device" else ".")
            )


@contextmanager
def tf32_allowed() -> Iterator[None]:
    """Let CUDA round the factors of float32 matrix multiplications to 10 bits of mantissa."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if before == "tf32":
        yield
        return
    # The older switch sets both. With the newer one alone, code that reads the older would raise.
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = before
