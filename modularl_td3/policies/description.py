"""What an exported policy takes and gives, in plain values that are stored with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import Entry, dotted
from modularl_td3.policies.discrete import Offsets
from modularl_td3.storage.folder import RunFolder
from modularl_td3.storage.settings_file import read_settings


def describe(
    architecture: Architecture, carried: Sequence[Entry], path: Path, offsets: Offsets
) -> dict[str, Any]:
    """`architecture` is the actor's alone, and `path` its run folder or policy file."""
    inputs = [_tensor(entry) for entry in architecture.observations]
    inputs += [_tensor(entry) | {"initial": 0} for entry in carried]
    if architecture.num_actions:
        action = _tensor(Entry("action", (), "int64"))
        action |= {"low": 0, "high": architecture.num_actions - 1}
    else:
        action = _tensor(Entry("action", architecture.action_shape))
        action |= {"low": architecture.action_low, "high": architecture.action_high}
    windows = [
        _tensor(Entry(f"next_{dotted(entry.key)}", entry.shape, entry.dtype)) for entry in carried
    ]
    for tensor in (*inputs, action):
        if offsets and tensor["name"] in offsets:
            tensor["start"] = offsets[tensor["name"]]
    taken: set[str] = set()
    for tensor in (*inputs, action, *windows):  # as "a.b" and ("a", "b") are spelt alike
        while tensor["name"] in taken:
            tensor["name"] += "_"
        taken.add(tensor["name"])
    for window, fed in zip(windows, inputs[len(inputs) - len(windows) :], strict=True):
        window["feeds"] = fed["name"]
    folder = RunFolder.of_policy(path)
    settings = read_settings(folder.settings) if folder else {}
    columns = folder and folder.dataset_columns()
    return {
        "inputs": inputs,
        "outputs": [action, *windows],
        "history": architecture.history,
        "env": settings.get("env") or None,
        "env_kwargs": settings.get("env_kwargs", {}),
        **({"dataset_columns": columns} if columns else {}),
    }


def _tensor(entry: Entry) -> dict[str, Any]:
    return {"name": dotted(entry.key), "shape": ["batch", *entry.shape], "dtype": entry.dtype}
