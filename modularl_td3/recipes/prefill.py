"""Reads the transitions that the `prefill` setting names."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from modularl_td3.errors import InputError
from modularl_td3.replay.steps import DONE, TERMINATED, TRUNCATED


def read_transitions(source: Any) -> TensorDictBase:
    """Take a TensorDict, a nested dict, or a file that holds one."""
    if isinstance(source, str):
        try:
            source = torch.load(Path(source).expanduser(), "cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            reason = getattr(error, "strerror", "it is not a dict of tensors")
            raise InputError(
                f"The prefill file {source} cannot be read ({reason}). "
                "Write it with torch.save(transitions.to_dict(), path)."
            ) from error
    if not isinstance(source, Mapping):
        raise InputError(f"prefill is a {type(source).__name__}. Give a TensorDict or a file.")
    transitions = source.copy() if isinstance(source, TensorDictBase) else TensorDict(source)
    if not transitions.batch_size:
        transitions.auto_batch_size_(1)
    # Any two of the flags give the third.
    done, terminated, truncated = (transitions.get(k, None) for k in (DONE, TERMINATED, TRUNCATED))
    if terminated is not None and truncated is not None:
        transitions.setdefault(DONE, terminated.logical_or(truncated))
    elif terminated is not None and done is not None:
        transitions[TRUNCATED] = done.logical_and(terminated.logical_not().view_as(done))
    return transitions
