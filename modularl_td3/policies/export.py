"""A saved policy as one file that runs without this package."""

import io
from pathlib import Path

import torch
from torch import Tensor, nn

from modularl_td3.console import quietly
from modularl_td3.errors import InputError, import_extra
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.history import slide
from modularl_td3.policies.loading import decision, read_saved
from modularl_td3.storage.atomic import atomic_write

EXAMPLE_BATCH = 2  # an example of 1 would fix the batch size


def export(path: str | Path, file: str | Path) -> None:
    """Write the policy of a run folder or a policy file as `.pt2` or `.onnx`.

    It maps a batch of observations to actions. A policy with a history also takes its window,
    all zeros at an episode's start, and returns the next window after the action.
    """
    file = Path(file).expanduser()
    serializers = {".pt2": _to_pt2, ".onnx": _to_onnx}
    if (suffix := file.suffix.lower()) not in serializers:
        raise InputError(f"the exported file {file} must be named with .pt2 or .onnx.")
    kind, architecture, weights = read_saved(path)
    policy = decision(kind, architecture, weights)
    if architecture.history:
        policy = WithWindow(policy, architecture).eval()
    with atomic_write(file) as destination, quietly():
        destination.write(serializers[suffix](policy, architecture))


class WithWindow(nn.Module):
    def __init__(self, decide: nn.Module, architecture: Architecture) -> None:
        super().__init__()
        self.decide = decide
        self.architecture = architecture

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        *observations, window = inputs
        window = slide(window, self.architecture.flatten(observations, window.dtype))
        return self.decide(window), window


def _trace(policy: nn.Module, architecture: Architecture) -> torch.export.ExportedProgram:
    examples = [
        torch.zeros(EXAMPLE_BATCH, *entry.shape, dtype=getattr(torch, entry.dtype))
        for entry in architecture.observations
    ]
    if architecture.history:
        examples.append(torch.zeros(EXAMPLE_BATCH, *architecture.window_shape))
    free_batch = {0: torch.export.Dim("batch")}
    return torch.export.export(
        policy, tuple(examples), dynamic_shapes={"inputs": (free_batch,) * len(examples)}
    )


def _to_pt2(policy: nn.Module, architecture: Architecture) -> bytes:
    archive = io.BytesIO()
    torch.export.save(_trace(policy, architecture), archive)
    return archive.getvalue()


def _to_onnx(policy: nn.Module, architecture: Architecture) -> bytes:
    import_extra("onnxscript", extra="export", purpose="export to ONNX")
    inputs = [
        key if isinstance(key, str) else ".".join(key) for key in architecture.observation_keys
    ]
    outputs = ["action"]
    if architecture.history:
        inputs.append("history")
        outputs.append("next_history")
    program = torch.onnx.export(
        _trace(policy, architecture), input_names=inputs, output_names=outputs, verbose=False
    )
    assert program is not None
    program.rename_axes({program.model.graph.inputs[0].shape[0]: "batch"})  # type: ignore
    return program.model_proto.SerializeToString()
