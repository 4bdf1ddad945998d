"""An agent's file: tensors and plain values, and no pickled code."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch

from modularl_td3.errors import InputError
from modularl_td3.storage import versions
from modularl_td3.storage.atomic import atomic_write, writing

VERSION_KEY = "modularl_td3_agent_version"


def write(path: str | Path, state: dict[str, Any]) -> None:
    """Replace the file only once the new one is whole."""
    path = Path(path).expanduser()
    contents = io.BytesIO()  # torch.save would hide a full disk behind an error of its own
    torch.save({VERSION_KEY: versions.current("agent"), **state}, contents)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(contents.getbuffer())


def read(path: str | Path) -> dict[str, Any]:
    foreign = InputError(f"{path} is damaged or not an agent's file. Use one from TD3.save.")
    with Path(path).expanduser().open("rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, EOFError, OSError, RuntimeError) as error:
            raise foreign from error
    if not isinstance(state, dict) or VERSION_KEY not in state:
        raise foreign
    version = state.pop(VERSION_KEY)
    return versions.upgrade("agent", state, version, source=path)


def check_fit(path: str | Path, saved: dict[str, Any], present: dict[str, Any]) -> None:
    """Refuse other networks before loading has changed any weight."""
    for key in saved | present:
        theirs, ours = (tuple(s[key].shape) if key in s else "missing" for s in (saved, present))
        if theirs != ours:
            raise InputError(
                f"{key!r} is {theirs} in {path} and {ours} in this agent. "
                "Build the agent with the networks that were saved."
            )
