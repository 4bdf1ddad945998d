"""The statistics of Stable-Baselines3's `VecNormalize`, read without running the pickle's code."""

import base64
import io
import math
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modularl_td3.errors import InputError
from modularl_td3.internals.stable_baselines import last_observations
from modularl_td3.modules.entries import Entry
from modularl_td3.modules.normalizer import SETTLED
from modularl_td3.paths import user_path
from modularl_td3.policies.stable_baselines_spaces import box_bounds, space_kind

USUAL_CLIP = 10
DRIFT = 0.5  # deviations by which statistics may move between a model's saving and their own
NO_FLOOR = 1e-30  # above 0, so that the normaliser adds none of its own
MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


def normalizer_state(
    model: Path, data: Mapping[str, Any], entries: Sequence[Entry], given: str | Path | None
) -> dict[str, Tensor] | None:
    """Return the state of the `RunningNormalizer` that stands for the wrapper, if there was one."""
    if given is not None:
        return None if str(given).lower() == "none" else _read(user_path(given), entries)
    stored = last_observations(data)
    seen, raw = (_arrays(one, entries) if one else None for one in stored)
    nearby = sorted([*model.parent.glob("*.pkl"), *model.parent.glob("*/*.pkl")])
    files = [file for file in nearby if re.search("vec_?norm", file.name, re.IGNORECASE)]
    fix = "Give the file that VecNormalize.save wrote as vec_normalize, or none if there was none."
    if seen is None or raw is None:  # it has taken no step
        if files:
            raise InputError(
                f"{model} may have been trained with the statistics in {files[0]}. {fix}"
            )
        return None

    def error(state: dict[str, Tensor] | None) -> float:
        """How far the model's last observation is from what these statistics make of the raw."""
        values = _joined(raw)
        if state is not None:
            values = (values - state["mean"]) / state["variance"].sqrt()
            values = values.clamp(-state["limit"], state["limit"])
        return float((values - _joined(seen)).abs().max())

    states = [_read(file, entries, must_fit=False) for file in files]
    best = min(filter(None, states), key=error, default=None)
    if best is not None and error(best) < min(DRIFT, error(None)):
        return best
    if sign := _sign(data["observation_space"], seen, raw):
        raise InputError(f"{model} seems to have been trained under VecNormalize: {sign}. {fix}")
    return None


def _sign(space: Any, seen: list[np.ndarray], raw: list[np.ndarray]) -> str | None:
    """With the wrapper, these are one observation from its two sides, and else two in a row."""
    if any(one.dtype != other.dtype for one, other in zip(seen, raw, strict=True)):
        return "its last observation has another type than the environment's"
    if space_kind(space) == "Box":
        low, high = box_bounds(space)
        is_inside = [((low <= one[0]) & (one[0] <= high)).all() for one in (seen, raw)]
        if is_inside == [False, True]:
            return "its last observation does not fit the observation space"
    for one, other in zip(seen, raw, strict=True):
        size, raw_size = np.abs(one).max(), np.abs(other).max()
        is_rescaled = raw_size > USUAL_CLIP + size or raw_size < size / USUAL_CLIP
        if one.dtype == np.float32 and size <= USUAL_CLIP and is_rescaled:
            return "its last observation is on another scale than the environment's"
    return None


def _read(
    file: Path, entries: Sequence[Entry], *, must_fit: bool = True
) -> dict[str, Tensor] | None:
    try:
        wrapper = _Unpickler(io.BytesIO(file.read_bytes())).load().state
        if not wrapper["norm_obs"]:
            return None
        moments, columns = wrapper["obs_rms"], []
        for entry in entries:
            own = moments.get(entry.key) if type(moments) is dict else moments
            values: Any = 0, 1, math.inf
            if own is not None:
                variance = _array(own.state["var"]) + wrapper["epsilon"]
                values = _array(own.state["mean"]), variance, wrapper["clip_obs"]
                np.reshape(variance, entry.shape)  # refuses another size
            columns.append([np.broadcast_to(np.ravel(x), math.prod(entry.shape)) for x in values])
    except (OSError, EOFError, pickle.UnpicklingError, *MALFORMED) as error:
        if not must_fit:
            return None
        raise InputError(
            f"{file} holds no statistics of this model's observations ({error}). Give the file "
            "that VecNormalize.save wrote for it."
        ) from error
    mean, variance, limit = torch.from_numpy(np.concatenate(columns, axis=1)).float()
    fixed = {"count": torch.tensor(SETTLED), "deviation_floor": torch.tensor(NO_FLOOR)}
    return {"mean": mean, "variance": variance, "limit": limit} | fixed


class _Inert(dict):
    """Stands for whatever a pickle builds or calls, and only notes what it is given."""

    arguments: tuple
    state: Any

    def __new__(cls, *arguments: Any) -> Any:
        made = super().__new__(cls)
        made.arguments, made.state = arguments, None
        return made

    def __init__(self, *_: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> "_Inert":
        return _Inert(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Inert


def _array(pickled: _Inert) -> np.ndarray:
    """NumPy pickles an array by its state, or from protocol 5 on by its buffer."""
    if pickled.state is None:
        buffer, kind, shape, order = pickled.arguments[:4]
    else:
        _, shape, kind, is_fortran, buffer = pickled.state
        order = "F" if is_fortran else "C"
    dtype = np.dtype(kind.arguments[0]).newbyteorder(kind.state[1])
    return np.frombuffer(buffer, dtype).reshape(shape, order=order)


def _arrays(stored: Mapping[str, Any], entries: Sequence[Entry]) -> list[np.ndarray]:
    """Return each entry of a stored observation, as [env, ...]."""
    pickled = _Unpickler(io.BytesIO(base64.b64decode(stored[":serialized:"]))).load()
    arrays = [_array(pickled.get(entry.key, pickled)) for entry in entries]
    return [
        one
        if one[0].size == math.prod(entry.shape)
        else np.zeros((len(one), *entry.shape))  # an index
        for one, entry in zip(arrays, entries, strict=True)
    ]


def _joined(arrays: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.hstack([one.reshape(len(one), -1) for one in arrays]).astype(float))
