"""A saved policy as one file that runs without this package."""

import io
from pathlib import Path

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from modularl_td3.console import quietly
from modularl_td3.errors import InputError, import_extra
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import dotted
from modularl_td3.modules.history import slide
from modularl_td3.policies.loading import ActorFactory, decision, read_saved
from modularl_td3.storage.atomic import atomic_write

EXAMPLE_BATCH = 2  # an example of 1 would fix the batch size


def export(path: str | Path, file: str | Path, *, actor: ActorFactory | None = None) -> None:
    """Write the policy of a run folder or a policy file as `.pt2` or `.onnx`.

    It maps a batch of observations to actions. A policy with a history also takes its window,
    all zeros at an episode's start, and returns the next window after the action. `actor` is
    as in `load_policy`.
    """
    file = Path(file).expanduser()
    serializers = {".pt2": _to_pt2, ".onnx": _to_onnx}
    if (suffix := file.suffix.lower()) not in serializers:
        raise InputError(f"the exported file {file} must be named with .pt2 or .onnx.")
    actor, architecture, weights = read_saved(path, actor)
    decide = decision(actor, architecture, weights)
    architecture = architecture.without_critic()
    policy = Standalone(decide, architecture).eval()
    with atomic_write(file) as destination, quietly():
        destination.write(serializers[suffix](policy, architecture))


class Standalone(nn.Module):
    """From the actor's entries, and its window if it has one, to the action and the next window."""

    def __init__(self, decide: TensorDictModule, architecture: Architecture) -> None:
        super().__init__()
        provided = [*architecture.observation_keys, *architecture.windows]
        if others := [dotted(key) for key in decide.in_keys if key not in provided]:
            raise InputError(
                f"the actor reads {', '.join(others)}, but an exported policy gets only "
                f"{', '.join(map(dotted, provided))}. Use load_policy for this one."
            )
        self.decide = decide
        self.architecture = architecture

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        keys = self.architecture.observation_keys
        observations = inputs[: len(keys)]
        entries = dict(zip(keys, observations, strict=True))
        if not self.architecture.history:
            return self._action(entries)
        window = slide(inputs[-1], self.architecture.flatten(observations, inputs[-1].dtype))
        return self._action(entries | {"history": window}), window

    def _action(self, entries: dict) -> Tensor:
        return self.decide(TensorDict(entries))["action"]


def _trace(policy: nn.Module, architecture: Architecture) -> torch.export.ExportedProgram:
    examples = [
        torch.zeros(EXAMPLE_BATCH, *entry.shape, dtype=getattr(torch, entry.dtype))
        for entry in architecture.observations
    ]
    if architecture.history:
        examples.append(torch.zeros(EXAMPLE_BATCH, *architecture.window_shape))
    free_batch = {0: torch.export.Dim("batch")}
    try:
        return torch.export.export(
            policy, tuple(examples), dynamic_shapes={"inputs": (free_batch,) * len(examples)}
        )
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"torch.export cannot trace the actor ({cause}). Its forward pass must take any batch "
            "size and never branch on a tensor's value: use torch.where."
        ) from error


def _to_pt2(policy: nn.Module, architecture: Architecture) -> bytes:
    archive = io.BytesIO()
    torch.export.save(_trace(policy, architecture), archive)
    return archive.getvalue()


def _to_onnx(policy: nn.Module, architecture: Architecture) -> bytes:
    import_extra("onnxscript", extra="export", purpose="export to ONNX")
    inputs = [dotted(key) for key in architecture.observation_keys]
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
