"""Logs that are TorchRL's transitions already: a TensorDict, or a dict that `torch.save` wrote."""

import pickle
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from modularl_td3.columns import STEPS, flat
from modularl_td3.datasets.recording import Field, Recording, cast, counted_row, stored_type
from modularl_td3.datasets.roles import Names, Slot
from modularl_td3.errors import InputError
from modularl_td3.leaves import RESERVED
from modularl_td3.paths import user_path
from modularl_td3.replay.steps import REWARD, entry

OUTCOMES = ("reward", "terminated", "truncated", "done")


def read_torch(path: Path, given: Names) -> Recording:
    return read_tensors(load_tensors(path), given, str(path))


def load_tensors(source: Any) -> TensorDictBase:
    """Take a TensorDict, a nested dict, or a file that holds one."""
    if isinstance(source, str | Path):
        try:
            source = torch.load(user_path(source), "cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            reason = getattr(error, "strerror", "it is not a dict of tensors")
            raise InputError(
                f"{source} cannot be read ({reason}). "
                "Write it with torch.save(transitions.to_dict(), path)."
            ) from error
    if not isinstance(source, Mapping):
        raise InputError(f"The transitions are a {type(source).__name__}. Give a TensorDict.")
    rows = source.copy() if isinstance(source, TensorDictBase) else TensorDict(source)
    return (rows if rows.batch_size else rows.auto_batch_size_(1)).reshape(-1)


def read_tensors(source: Any, given: Names, name: str = "the TensorDict") -> Recording:
    """An observation is each entry that a step has both at its root and under "next"."""
    rows = load_tensors(source)
    if given:
        raise InputError(f"columns is given, but TorchRL's keys name the parts of {name}. Drop it.")
    if STEPS in rows and (rows[STEPS] != 1).any():
        raise InputError(f"{STEPS!r} is not 1 everywhere in {name}. Pass one-step transitions.")
    keys: dict[Slot, Any] = {("action",): "action", ("reward",): REWARD}
    keys |= {(role,): ("next", role) for role in OUTCOMES if ("next", role) in rows}
    keys |= {("next_action",): ("next", "action")} if ("next", "action") in rows else {}
    now = {(key,) if isinstance(key, str) else key for key in flat(rows)}
    for path in sorted(key[1:] for key in now if key[0] == "next" and key[1] not in RESERVED):
        if path in now:
            keys |= {("observation", *path): path, ("next_observation", *path): ("next", *path)}
        elif path[0] == "info":
            keys[path] = ("next", *path)
    if not any(slot[0] == "observation" for slot in keys):
        raise InputError(f"{name} has no entry both at its root and under 'next'. Add the latter.")

    def field(role: str, key: Any) -> Field:
        values = entry(rows, key).numpy(force=True).copy()  # loading works in place
        values = cast(values, stored_type(role, values.dtype))
        label = key if isinstance(key, str) else ".".join(key)
        return Field(values if values.ndim > 1 else values[:, None], [label])

    fields = {slot: field(slot[0], key) for slot, key in keys.items()}
    return Recording(name, fields, partial(counted_row, name), from_gymnasium=True, any_order=True)
