"""A checked recording as TorchRL's transitions."""

import numpy as np
import torch
from tensordict import NestedKey, TensorDict

from modularl_td3.datasets.episodes import Ends
from modularl_td3.datasets.faults import blocks
from modularl_td3.datasets.recording import Recording
from modularl_td3.datasets.roles import Slot
from modularl_td3.errors import InputError
from modularl_td3.leaves import RESERVED


def require_matching_observations(recording: Recording) -> None:
    def describe(role: str) -> dict[str, str]:
        whole = role.removeprefix("next_")
        return {
            ".".join(keys) or whole: f"{field.values.dtype}{list(field.values.shape[1:])}"
            for keys, field in recording.entries(role).items()
        }

    for role in "observation", "action":
        now, following = describe(role), describe(f"next_{role}")
        if following and now != following:
            raise InputError(
                f"{recording.source} has the {role} {now}, but the next {role} {following}. "
                "Give both the same entries, in the same order of columns."
            )
    for keys in recording.entries("observation"):
        if keys and keys[0] in RESERVED:
            raise InputError(
                f"the observation in {recording.source} has an entry named {keys[0]!r}, a key that "
                "TorchRL uses itself. Give it another name in columns."
            )


def to_transitions(recording: Recording, ends: Ends) -> TensorDict:
    """Take over the recording's arrays. It cannot be used afterwards."""
    arrays: dict[Slot, np.ndarray] = {
        keys or ("observation",): field.values
        for keys, field in recording.entries("observation").items()
    }
    observed = list(arrays)
    arrays["action",] = recording.fields["action",].values
    if "next_action" in recording:
        arrays["next", "action"] = recording.fields["next_action",].values
    arrays |= {("next", "info", *k): one.values for k, one in recording.entries("info").items()}
    arrays["next", "reward"] = recording.column("reward")[:, None]
    done, terminated = ends.last, ends.terminated
    if "next_observation" in recording:
        for keys, field in recording.entries("next_observation").items():
            arrays["next", *(keys or ("observation",))] = field.values
        if ends.dropped.any():
            kept = ~ends.dropped
            arrays = {keys: values[kept] for keys, values in arrays.items()}
            done, terminated = (done | np.append(~kept[1:], True))[kept], terminated[kept]
    else:
        # The following row has the next observation, so an episode's last row gives no transition
        # unless it is terminal, when no value of the next observation is needed.
        goes_on = ~ends.last | np.append(ends.final[1:], False)
        kept = goes_on | terminated
        if not kept.any():
            raise InputError(
                f"every episode of {recording.source} has one row and no next observation. "
                "Check what marks the episodes, or name the columns of the next observation."
            )
        following = {("next", *keys): _following(arrays[keys], kept, goes_on) for keys in observed}
        arrays = {keys: _pack(each, kept, into=each) for keys, each in arrays.items()} | following
        done, terminated = (done | np.append(~kept[1:], True))[kept], terminated[kept]
    flags: dict[Slot, np.ndarray] = {
        ("is_init",): np.append(True, done[:-1]),
        ("next", "terminated"): terminated,
        ("next", "truncated"): done & ~terminated,
        ("next", "done"): done,
    }
    arrays |= {keys: values[:, None] for keys, values in flags.items()}
    tensors: dict[NestedKey, torch.Tensor] = {
        keys: torch.from_numpy(values) for keys, values in arrays.items()
    }
    return TensorDict(tensors, batch_size=[len(done)])


def _following(values: np.ndarray, kept: np.ndarray, goes_on: np.ndarray) -> np.ndarray:
    """For each kept row, the following one if its episode goes on, and else itself."""
    following = np.empty((np.count_nonzero(kept), *values.shape[1:]), values.dtype)
    _pack(values, np.append(False, kept[:-1]), into=following)
    following[np.flatnonzero(~goes_on[kept])] = values[np.flatnonzero(kept & ~goes_on)]
    return following


def _pack(values: np.ndarray, chosen: np.ndarray, *, into: np.ndarray) -> np.ndarray:
    """Write `values[chosen]` at the start of `into`, which may be `values` itself."""
    source, filled = _rows(values), 0
    for block in blocks(values):
        rows = source[block][chosen[block]].view(values.dtype).reshape(-1, *values.shape[1:])
        into[filled : filled + len(rows)] = rows
        filled += len(rows)
    return into[:filled]


def _rows(values: np.ndarray) -> np.ndarray:
    """View each row as one item, so that a mask copies whole runs of rows at once."""
    return values.reshape(len(values), -1).view(f"V{values[0].nbytes}")[:, 0]
