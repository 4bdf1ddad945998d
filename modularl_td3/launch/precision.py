"""TensorFloat-32 for the length of a run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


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
