"""Transitions from a file or a Minari data set."""

import inspect
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from modularl_td3 import checks
from modularl_td3.datasets import minari_sets
from modularl_td3.datasets.actions import action_bounds, hold_within, require_indices
from modularl_td3.datasets.arrays import read_hdf5, read_npz
from modularl_td3.datasets.episodes import Ends, find_ends
from modularl_td3.datasets.faults import CORRECT_IT, require_finite
from modularl_td3.datasets.order import in_episode_order
from modularl_td3.datasets.recording import Recording
from modularl_td3.datasets.roles import Names, parse_columns
from modularl_td3.datasets.tensors import read_tensors, read_torch
from modularl_td3.datasets.transitions import require_matching_observations, to_transitions
from modularl_td3.errors import InputError
from modularl_td3.paths import user_path
from modularl_td3.settings.import_names import import_named

ARRAY_READERS = {".npz": read_npz, ".pt": read_torch, ".hdf5": read_hdf5, ".h5": read_hdf5}
CSV, PARQUET = (".csv", ".tsv", ".txt"), (".parquet", ".pq")
CORRECT_THE_FUNCTION = (
    "Make the reward function give a number there, from that episode's own rows: shift and diff "
    "have none at its ends"
)


@dataclass(frozen=True)
class Log:
    """Transitions, and their action space as far as the source or the caller states it."""

    source: str
    transitions: TensorDict
    action_low: Tensor | None = None
    action_high: Tensor | None = None
    num_actions: int = 0
    unlinked: int = 0  # rows that the following one does not go on from, inside an episode
    joined: tuple[tuple[str, Sequence[str]], ...] = ()  # each vector that is several columns


def load_transitions(
    source: Any,
    *,
    columns: Mapping[str, Any] | None = None,
    reward: Callable[[Any], Any] | str | None = None,
    time_format: str | None = None,
    time_limit: float | None = None,
    split_gaps: bool = False,
    action_low: Any = None,
    action_high: Any = None,
    clip_actions: bool = False,
    num_actions: int = 0,
    encoding: str | None = None,
) -> TensorDict:
    """Read a log as one-step transitions [N] with TorchRL's keys, an episode after another.

    ("next", "done") is true in each episode's last row, and so is "terminated" or "truncated".

    Args:
        source: a .npz, HDF5, CSV, Parquet or .pt file, a DataFrame, a TensorDict, or a Minari data
            set: its folder, the id of a local one, or a `MinariDataset`.
        columns: the names of the columns or arrays for "observation", "action", "reward",
            "next_observation", "next_action", "terminated", "truncated", "done", "episode" and
            "step". Each is a name, in a table also a `*` pattern, or a list of them, and for a Dict
            observation a dict of those. The defaults are D4RL's names and the roles' own.
        reward: for a table without a reward, a function from the whole DataFrame to one number a
            row, or its name as "module:function".
        time_format: how the "step" column writes its times, such as "%d/%m/%Y %H:%M:%S". It is
            needed where the day cannot be told from the month.
        time_limit: the steps after which an episode times out, for a log that does not mark
            that. `math.inf` says that none does.
        split_gaps: ends an episode where the "step" skips, instead of refusing the log.
        action_low, action_high: bounds that the actions must keep. Minari's are the default.
        clip_actions: clips the actions to those bounds, instead of refusing the log.
        num_actions: for discrete actions, how many there are.
        encoding: that of a CSV file, such as "utf-16" or "cp1252", if it is not UTF-8.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     log = pathlib.Path(folder, "log.csv")
    ...     _ = log.write_text("run;x;u;r\\n1;0,5;1;-2\\n1;0,25;1;-1\\n1;0;0;0\\n")
    ...     names = {"observation": "x", "action": "u", "reward": "r", "episode": "run"}
    ...     rows = load_transitions(log, columns=names)
    >>> rows["next", "observation"].tolist(), rows["next", "truncated"].tolist()
    ([[0.25], [0.0]], [[False], [True]])
    """
    return read_log(**locals()).transitions


OPTIONS = tuple(inspect.signature(load_transitions).parameters)[1:]


def read_log(
    source: Any,
    *,
    columns: Mapping[str, Any] | None = None,
    reward: Callable[[Any], Any] | str | None = None,
    time_format: str | None = None,
    time_limit: float | None = None,
    split_gaps: bool = False,
    action_low: Any = None,
    action_high: Any = None,
    clip_actions: bool = False,
    num_actions: int = 0,
    encoding: str | None = None,
) -> Log:
    """As `load_transitions`, and keep the action space too."""
    if time_limit is not None and time_limit != math.inf:
        checks.count("time_limit", time_limit, least=1)
    checks.count("num_actions", num_actions, least=0)
    for name, value in {"split_gaps": split_gaps, "clip_actions": clip_actions}.items():
        if not isinstance(value, bool | np.bool_):
            raise InputError(f"{name} is {value!r}, but must be true or false.")

    reward = import_named("reward", reward) if isinstance(reward, str) else reward
    if not (reward is None or callable(reward)):
        raise InputError(f"reward is a {type(reward).__name__}, but must be a function.")

    try:
        given = parse_columns({} if columns is None else columns)
        recording = _read(source, given, encoding, reward=reward, time_format=time_format)
    except MemoryError as error:
        raise InputError("The log does not fit in memory. Use a part of it.") from error
    require_matching_observations(recording)
    num_actions = num_actions or recording.declared.get("num_actions", 0)
    bounds = action_bounds(recording, action_low, action_high)
    if num_actions and bounds:
        raise InputError(
            f"the actions of {recording.source} are both discrete and bounded. Give num_actions "
            "for discrete ones, or action_low and action_high for continuous ones."
        )
    if clip_actions and not bounds:
        raise InputError(
            f"clip_actions is set, but {recording.source} states no bounds. Give action_low and "
            "action_high."
        )
    if time_format is not None and "step" not in recording:
        raise InputError("time_format is given, but no 'step'. Name the times as that in columns.")
    if split_gaps and "step" not in recording:
        raise InputError("split_gaps is set, but gaps show only in a 'step'. Name it in columns.")

    for role in ("episode", "step"):
        for field in recording.entries(role).values():
            require_finite(recording, field)
    recording = in_episode_order(recording)
    ends = find_ends(recording, time_limit=time_limit, split_gaps=split_gaps)
    if reward is not None:
        from modularl_td3.datasets.rewards import with_reward  # which needs pandas

        recording = with_reward(recording, ends, reward)
    _require_finite_steps(recording, ends)
    if bounds:
        hold_within(recording, *bounds, clip=clip_actions)
    if num_actions:
        require_indices(recording, num_actions)
    for doubt in ends.doubts:  # only now, as a bad value may have been their cause
        warnings.warn(doubt, stacklevel=1)
    joined = tuple(
        (".".join(slot), field.names)
        for slot, field in recording.fields.items()
        if slot[0] in ("observation", "action") and len(field.names) > 1
    )
    transitions = to_transitions(recording, ends)
    if num_actions:
        transitions["action"] = transitions["action"].flatten().long()
    low, high = map(torch.from_numpy, bounds) if bounds else (None, None)
    return Log(recording.source, transitions, low, high, num_actions, ends.unlinked, joined)


def _read(source: Any, given: Names, encoding: str | None, **for_tables: Any) -> Recording:
    path = _existing(source) if isinstance(source, str | os.PathLike) else None
    suffix = path.suffix.lower() if path and not path.is_dir() else None
    if encoding is not None and suffix not in CSV:
        raise InputError("encoding is given, but only a CSV file has one. Drop it.")

    if hasattr(source, "iloc") or suffix in CSV + PARQUET:
        from modularl_td3.datasets import tabular  # which needs pandas

        options = tabular.TableOptions(**for_tables)
        if path is None:
            return tabular.read_frame(source, given, options)
        if suffix in PARQUET:
            return tabular.read_parquet(path, given, options)
        return tabular.read_csv(path, given, options, "utf-8" if encoding is None else encoding)

    for name in (name for name, value in for_tables.items() if value):
        raise InputError(f"{name} is for a table: a DataFrame, or a CSV or Parquet file. Drop it.")
    if isinstance(source, Mapping):
        return read_tensors(source, given)
    if path and suffix is not None:
        if suffix not in ARRAY_READERS:
            suffixes = ", ".join([*ARRAY_READERS, *CSV, *PARQUET])
            raise InputError(
                f"{path} is not named as a log: those end in {suffixes}. "
                "Save it in one of these formats."
            )
        return ARRAY_READERS[suffix](path, given)
    if not (path or hasattr(source, "iterate_episodes")):
        raise InputError(
            f"the source is a {type(source).__name__}, but must be a path, a DataFrame, a "
            "TensorDict or a Minari data set."
        )
    if given:
        raise InputError(f"columns is given, but Minari names the parts of {source}. Drop it.")
    return minari_sets.read_minari(path) if path else minari_sets.read_dataset(source, source.id)


def _existing(source: str | os.PathLike) -> Path:
    if (path := user_path(source)).exists():
        return path
    if not minari_sets.DATASET_ID.fullmatch(path.as_posix()):
        raise InputError(f"{source} does not exist. Check the path.")
    return minari_sets.local_folder(path.as_posix())


def _require_finite_steps(recording: Recording, ends: Ends) -> None:
    for field in recording.entries("observation").values():
        require_finite(recording, field)
    require_finite(recording, recording.fields["action",], skip=ends.final)
    # Such a row only ends the transition before it, and a reward of the next state is NaN there.
    gives_none = ends.last & ~ends.terminated & ~np.append(ends.final[1:], False)
    unused = ends.final | (gives_none & ("next_observation" not in recording))
    fix = CORRECT_IT if recording.table is None else CORRECT_THE_FUNCTION
    require_finite(recording, recording.fields["reward",], skip=unused, fix=fix)
    rows = np.flatnonzero(ends.jumps)  # any other next observation equals an observation
    for keys, field in recording.entries("next_observation").items():
        faulty = rows[~np.isfinite(field.values[rows]).reshape(len(rows), -1).all(-1)]
        unused = faulty[ends.terminated[faulty]]  # nothing follows a terminal state
        field.values[unused] = recording.fields["observation", *keys].values[unused]
        if len(unused) < len(faulty):
            require_finite(recording, field)
