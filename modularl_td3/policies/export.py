"""A saved policy as one file that runs without this package."""

import io
import json
from collections.abc import Callable, Sequence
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
from modularl_td3.paths import user_path
from modularl_td3.policies.c_header import to_header
from modularl_td3.policies.description import describe
from modularl_td3.policies.loading import (
    ActorFactory,
    decision,
    read_saved,
    sample_inputs,
    state_entries,
)
from modularl_td3.storage.atomic import atomic_write

EXAMPLE_BATCH = 2  # an example of 1 would fix the batch size
DESCRIPTION = "description.json"
TOLERANCE = 1e-3  # of an output's size

Run = Callable[[list[Tensor]], Sequence[Tensor]]  # of what was exported


def export(
    path: str | Path,
    file: str | Path,
    *,
    actor: ActorFactory | None = None,
    vec_normalize: str | Path | None = None,
) -> None:
    """Write the policy that `load_policy(path, actor=actor)` gives as `.pt2`, `.onnx` or `.h`.

    It maps a batch of observations to actions. A policy with a history or a recurrent state also
    takes that, all zeros at an episode's start, and returns the next one after the action. The file
    describes its inputs and outputs under the name "description.json".

    A `.h` file is C99 for one observation at a time, and keeps such a state inside.

    A row with a NaN or an infinity gets the action nearest to 0, and its state back unchanged.
    The file is run against the policy before it is written.

    Args:
        path: A run folder, a policy file, or the model.zip of Stable-Baselines3's TD3 or DDPG.
        file: The file to write. Its suffix chooses the format.
        actor, vec_normalize: As for `load_policy`.
    """
    file = user_path(file)
    if (suffix := file.suffix.lower()) not in (*FORMATS, ".h"):
        raise InputError(f"the exported file {file} must be named with .pt2 or .onnx, or .h for C.")
    actor, architecture, weights, offsets = read_saved(path, actor, vec_normalize)
    decide = decision(actor, architecture, weights)
    architecture = architecture.without_critic()
    policy = Standalone(decide, architecture).eval()
    description = describe(architecture, policy.carried, user_path(path), offsets)
    with quietly():
        if suffix == ".h":
            contents = to_header(policy, description, file.stem)
        else:
            contents, run = FORMATS[suffix](policy, description)
            _require_same_outputs(run, policy, suffix)
    with atomic_write(file) as destination:
        destination.write(contents)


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
        resting = torch.zeros((), dtype=torch.long)
        if not architecture.num_actions:
            low, high = torch.tensor([architecture.action_low, architecture.action_high])
            resting = torch.zeros_like(low).clamp(low, high).reshape(architecture.action_shape)
        self.register_buffer("resting", resting)

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        entries = {entry.key: value for entry, value in zip(self.entries, inputs, strict=True)}
        windows = advance(self.architecture, entries)
        if self.states:  # the caller marks an episode's start by a state of zeros
            entries["is_init"] = inputs[0].new_zeros(inputs[0].shape[0], 1, dtype=torch.bool)
        with unrolling(self.decide.modules(), along_time=False):
            outputs = self.decide(TensorDict(entries | windows))
        after = (*windows.values(), *(outputs[under_next(one.key)] for one in self.states))
        results = (outputs["action"], *after)
        floats = [x for x in (*inputs, *results) if x.is_floating_point()]
        # x - x is 0, unless x is NaN or infinite. Not every runtime has isfinite.
        flaws: Any = sum((x - x).unsqueeze(-1).flatten(1).sum(1) for x in floats)
        fallbacks: Any = (self.resting, *inputs[len(inputs) - len(after) :])
        safe = tuple(
            torch.where((flaws == 0)[..., *[None] * (new.ndim - 1)], new, old) if floats else new
            for new, old in zip(results, fallbacks, strict=True)
        )
        return safe if after else safe[0]


def _require_same_outputs(run: Run, policy: Standalone, suffix: str) -> None:
    for rows in 1, 5:
        inputs = list(sample_inputs(policy.entries, rows).values())
        for faulty in [x for x in inputs if x.is_floating_point()][: rows > 1]:
            faulty.view(rows, -1)[1:3, 0] = torch.tensor([torch.nan, torch.inf])
        wanted = policy(*inputs)
        try:
            for one, other in zip(run(inputs), wanted if policy.carried else [wanted], strict=True):
                size = (
                    float(other.nan_to_num(0, 0, 0).abs().max()) if other.is_floating_point() else 0
                )
                torch.testing.assert_close(
                    one, other, rtol=0, atol=TOLERANCE * size, equal_nan=True
                )
        except Exception as error:  # a runtime has its own kinds
            raise InputError(
                f"As {suffix}, the policy does not give its own outputs, so nothing is written. "
                f"Use another format, or load_policy. {error}"
            ) from error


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


def _to_pt2(policy: Standalone, description: dict[str, Any]) -> tuple[bytes, Run]:
    archive = io.BytesIO()
    torch.export.save(_trace(policy), archive, extra_files={DESCRIPTION: _as_json(description)})

    def run(inputs: list[Tensor]) -> Sequence[Tensor]:
        outputs = torch.export.load(io.BytesIO(archive.getvalue())).module()(*inputs)
        return outputs if policy.carried else [outputs]

    return archive.getvalue(), run


def _to_onnx(policy: Standalone, description: dict[str, Any]) -> tuple[bytes, Run]:
    import_extra("onnxscript", extra="export", purpose="export to ONNX")
    runtime = import_extra("onnxruntime", extra="export", purpose="export to ONNX")
    program = torch.onnx.export(_trace(policy), verbose=False)
    assert program is not None
    graph = program.model.graph
    names = [each["name"] for end in ("inputs", "outputs") for each in description[end]]
    # All values share one namespace, and the observation's entries may be called anything.
    for value in [*graph.initializers.values(), *(x for node in graph for x in node.outputs)]:
        while value.name in names:
            value.name = f"inner_{value.name}"
    for value, name in zip([*graph.inputs, *graph.outputs], names, strict=True):
        value.name = name
    program.rename_axes({graph.inputs[0].shape[0]: "batch"})  # type: ignore
    program.model.metadata_props[DESCRIPTION] = _as_json(description)
    contents = program.model_proto.SerializeToString()

    def run(inputs: list[Tensor]) -> Sequence[Tensor]:
        session = runtime.InferenceSession(contents, providers=["CPUExecutionProvider"])
        feeds = {name: one.numpy() for name, one in zip(names, inputs, strict=False)}
        return list(map(torch.from_numpy, session.run(None, feeds)))

    return contents, run


def _as_json(description: dict[str, Any]) -> str:
    return json.dumps(description, default=str)  # env_kwargs may hold TOML's dates


FORMATS = {".pt2": _to_pt2, ".onnx": _to_onnx}
