"""A saved policy as one file that runs without this package."""

import io
import json
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from modularl_td3.collectors.acting import hidden_keys, under_next
from modularl_td3.console import quietly
from modularl_td3.errors import InputError, import_extra
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import dotted
from modularl_td3.modules.history import advance
from modularl_td3.objectives.support.recurrence import unrolling
from modularl_td3.policies.description import describe
from modularl_td3.policies.loading import ActorFactory, decision, read_saved, state_entries
from modularl_td3.storage.atomic import atomic_write

EXAMPLE_BATCH = 2  # an example of 1 would fix the batch size
DESCRIPTION = "description.json"


def export(path: str | Path, file: str | Path, *, actor: ActorFactory | None = None) -> None:
    """Write the policy that `load_policy(path, actor=actor)` gives as `.pt2` or `.onnx`.

    It maps a batch of observations to actions. A policy with a history or a recurrent state also
    takes that, all zeros at an episode's start, and returns the next one after the action. The file
    describes its inputs and outputs under the name "description.json".

    Args:
        path: A run folder, a policy file, or the model.zip of Stable-Baselines3's TD3 or DDPG.
        file: The file to write. Its suffix chooses the format.
        actor: The function that the run was given as `actor`, if any.
    """
    file = Path(file).expanduser()
    serializers = {".pt2": _to_pt2, ".onnx": _to_onnx}
    if (suffix := file.suffix.lower()) not in serializers:
        raise InputError(f"the exported file {file} must be named with .pt2 or .onnx.")
    actor, architecture, weights, offsets = read_saved(path, actor)
    decide = decision(actor, architecture, weights)
    architecture = architecture.without_critic()
    policy = Standalone(decide, architecture).eval()
    description = describe(architecture, policy.carried, Path(path).expanduser(), offsets)
    with atomic_write(file) as destination, quietly():
        destination.write(serializers[suffix](policy, description))


class Standalone(nn.Module):
    """From the actor's entries and what it carries to the action and what it carries next."""

    def __init__(self, decide: TensorDictModule, architecture: Architecture) -> None:
        super().__init__()
        seen, hidden = (*architecture.observations, *architecture.kept), hidden_keys(decide)
        keys = [*(entry.key for entry in seen), *hidden, *["is_init"] * bool(hidden)]
        if others := [dotted(key) for key in decide.in_keys if key not in keys]:
            raise InputError(
                f"the actor reads {', '.join(others)}, but an exported policy gets only "
                f"{', '.join(map(dotted, keys))}. Use load_policy for this one."
            )
        self.decide, self.architecture = decide, architecture
        self.states = state_entries(decide, seen)
        self.carried = (*architecture.kept, *self.states)
        self.entries = (*seen, *self.states)

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        entries = {entry.key: value for entry, value in zip(self.entries, inputs, strict=True)}
        windows = advance(self.architecture, entries)
        if self.states:  # the caller marks an episode's start by a state of zeros
            entries["is_init"] = inputs[0].new_zeros(inputs[0].shape[0], 1, dtype=torch.bool)
        with unrolling(self.decide.modules(), along_time=False):
            outputs = self.decide(TensorDict(entries | windows))
        after = (*windows.values(), *(outputs[under_next(one.key)] for one in self.states))
        return (outputs["action"], *after) if after else outputs["action"]


def _trace(policy: Standalone) -> torch.export.ExportedProgram:
    examples = [entry.zeros(EXAMPLE_BATCH) for entry in policy.entries]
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


def _to_pt2(policy: Standalone, description: dict[str, Any]) -> bytes:
    archive = io.BytesIO()
    torch.export.save(_trace(policy), archive, extra_files={DESCRIPTION: _as_json(description)})
    return archive.getvalue()


def _to_onnx(policy: Standalone, description: dict[str, Any]) -> bytes:
    import_extra("onnxscript", extra="export", purpose="export to ONNX")
    inputs, outputs = ([each["name"] for each in description[end]] for end in ("inputs", "outputs"))
    program = torch.onnx.export(
        _trace(policy), input_names=inputs, output_names=outputs, verbose=False
    )
    assert program is not None
    program.rename_axes({program.model.graph.inputs[0].shape[0]: "batch"})  # type: ignore
    program.model.metadata_props[DESCRIPTION] = _as_json(description)
    return program.model_proto.SerializeToString()


def _as_json(description: dict[str, Any]) -> str:
    return json.dumps(description, default=str)  # env_kwargs may hold TOML's dates
