"""A checked recording as TorchRL's transitions."""

import numpy as np
import torch
from tensordict import NestedKey, TensorDict

from modularl_td3.errors import InputError
from modularl_td3.leaves import RESERVED
from modularl_td3.replay.logged.episodes import Ends
from modularl_td3.replay.logged.faults import blocks
from modularl_td3.replay.logged.recording import Recording
from modularl_td3.replay.logged.roles import Slot


def require_matching_observations(recording: Recording) -> None:
    def describe(role: str) -> dict[str, str]:
        return {
            ".".join(keys) or "observation": f"{field.values.dtype}{list(field.values.shape[1:])}"
            for keys, field in recording.entries(role).items()
        }

    now, following = describe("observation"), describe("next_observation")
    if following and now != following:
        raise InputError(
            f"{recording.source} has the observation {now}, but the next observation {following}. "
            "Give both the same entries, in the same order of columns."
        )
    for keys in recording.entries("observation"):
        if keys and keys[0] in RESERVED:
            raise InputError(
                f"the observation in {recording.source} has an entry named {keys[0]!r}, a key that "
                "TorchRL uses itself. Give it another name in columns."
            )


def to_transitions(recording: Recording, ends: Ends) -> TensorDict:
    """Take over the recording's arrays, which is of no use afterwards."""
    arrays: dict[Slot, np.ndarray] = {
        keys or ("observation",): field.values
        for keys, field in recording.entries("observation").items()
    }
    observed = list(arrays)
    arrays["action",] = recording.fields["action",].values
    arrays["next", "reward"] = recording.column("reward")[:, None]
    done, terminated = ends.last, ends.terminated
    if "next_observation" in recording:
        for keys, field in recording.entries("next_observation").items():
            arrays["next", *(keys or ("observation",))] = field.values
    else:
        # The following row has the next observation, so an episode's last row gives no transition
        # unless it is terminal, when no value of the next observation is needed.
        goes_on = ~ends.last | np.append(ends.final[1:], False)
        kept = goes_on | terminated
        rows = np.flatnonzero(kept)
        if not len(rows):
            raise InputError(
                f"every episode of {recording.source} has one row and no next observation. "
                "Check what marks the episodes, or name the columns of the next observation."
            )
        following = {
            ("next", *keys): arrays[keys].take(rows + goes_on[rows], 0) for keys in observed
        }
        arrays = {keys: _keep(values, rows) for keys, values in arrays.items()} | following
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


def _keep(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`values[rows]` in place, for rising rows."""
    kept = values[: len(rows)]
    if rows[-1] >= len(rows):
        for block in blocks(kept):
            kept[block] = values.take(rows[block], axis=0)
    return kept
