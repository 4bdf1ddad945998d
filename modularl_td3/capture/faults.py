"""Tells what a step does wrong from what capturing it does wrong."""

import os
import traceback
from pathlib import Path

import torch

PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
PYTORCH = f"{Path(torch.__file__).parent}{os.sep}"


class Obstacle(Exception):
    """Something in a step that a graph cannot repeat. The text goes on from "runs eagerly: "."""


def reason(error: Exception) -> str:
    """Explain an error that came from capturing a step which runs without one."""
    if isinstance(error, Obstacle):
        return str(error)
    frames = reversed(traceback.extract_tb(error.__traceback__))
    frame = next(frame for frame in frames if not frame.filename.startswith(PYTORCH))
    what = f"{summary(error)}, at {frame.filename}:{frame.lineno}"
    if frame.filename.startswith(PACKAGE):
        return (
            f"modularl_td3 failed to capture it on PyTorch {torch.__version__} ({what}). "
            "The fault is ours, so please report it"
        )
    return f"it fails while torch.compiler.is_compiling() is true ({what})"


def summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
