"""An agent's file: tensors and plain values, and no pickled code."""

import io
import pickle
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modularl_td3.errors import InputError
from modularl_td3.paths import user_path
from modularl_td3.storage import versions
from modularl_td3.storage.atomic import atomic_write, writing

VERSION_KEY = "modularl_td3_agent_version"

# An optimiser's settings are often NumPy's numbers, as from a sweep. These rebuild them.
NUMBER_CODES = "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]
NUMPY_GLOBALS = {
    *(np.float64().__reduce__()[0], np.zeros(0).__reduce__()[0], np.ndarray, np.dtype),
    *(type(np.dtype(code)) for code in NUMBER_CODES),
}


def write(path: str | Path, state: dict[str, Any]) -> None:
    """Replace the file only once the new one is whole."""
    path = user_path(path)
    contents = io.BytesIO()  # torch.save would hide a full disk behind an error of its own
    torch.save({VERSION_KEY: versions.current("agent"), **state}, contents)
    with _numpy_allowed():
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(
            io.BytesIO(contents.getbuffer())
        )
    if unsafe:
        raise InputError(
            f"The agent's networks or optimisers hold a {min(unsafe)}, which could not be loaded "
            "without running code. Keep only tensors, numbers and text in their state."
        )
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(contents.getbuffer())


def read(path: str | Path) -> dict[str, Any]:
    foreign = InputError(f"{path} is damaged or not an agent's file. Use one from TD3.save.")
    with user_path(path).open("rb") as file, _numpy_allowed():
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


def _numpy_allowed() -> AbstractContextManager:
    """The block's end forbids them again, so leave out those that the user has allowed."""
    new = NUMPY_GLOBALS - set(torch.serialization.get_safe_globals())
    return torch.serialization.safe_globals(list(new))  # type: ignore[arg-type]
