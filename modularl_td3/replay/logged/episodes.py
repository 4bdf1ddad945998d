"""Where a log's episodes end, and which of the ends are terminal."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from modularl_td3.errors import InputError
from modularl_td3.replay.logged.faults import read_flags
from modularl_td3.replay.logged.order import episode_changes, jumps, step_breaks
from modularl_td3.replay.logged.recording import Recording

# Any of these shows where an episode stops without a terminal state.
SHOW_TIME_OUTS = ("truncated", "done", "episode", "step", "next_observation")


class Ends(NamedTuple):
    """One flag for each row of the file."""

    last: np.ndarray
    terminated: np.ndarray
    final: np.ndarray  # the row holds only its episode's final observation
    jumps: np.ndarray  # its next observation is not the following row's observation
    doubts: list[str]  # what the user should be warned of


def find_ends(recording: Recording, *, time_limit: float | None, split_gaps: bool) -> Ends:
    _require_marks(recording, time_limit)
    doubts: list[str] = []
    blank = _blank_steps(recording)
    terminated, truncated, done = (
        read_flags(recording, role, blank) for role in ("terminated", "truncated", "done")
    )
    last, jumped = terminated | truncated | done, np.zeros(len(recording), bool)
    parted = np.zeros_like(last)
    last[-1] = parted[-1] = jumped[-1] = True
    if "episode" in recording:
        parted[:-1] = episode_changes(recording)
    if "step" in recording:
        parted[:-1] |= step_breaks(recording, last | parted, split_gaps=split_gaps)
    last |= parted
    if "terminated" not in recording:
        terminated = done & ~truncated
    elif not recording.gymnasium_flags and truncated.any() and terminated[truncated].all():
        doubts.append(
            f"{recording.place(int(truncated.argmax()))}: this time-out is flagged as terminal "
            "too, like all the others, so they are all read as time-outs only."
        )
        terminated &= ~truncated
    final = _final_rows(blank, last, parted)
    if final.any():
        before = np.flatnonzero(final) - 1
        terminated[before] |= terminated[before + 1] & ~truncated[before]
        terminated[final], last[final], last[before] = False, True, True
    if "next_observation" in recording:
        jumped[:-1] = jumps(recording)
        unmarked = jumped & ~last
        last |= jumped
        if unmarked.any() and any(role in recording for role in SHOW_TIME_OUTS[:-1]):
            doubts.append(
                f"{recording.place(int(unmarked.argmax()))}: the next observation is not that of "
                f"the following row, though no episode ends here ({unmarked.sum():,} such gaps in "
                "all). The episode is cut at each, as at a time-out."
            )
    if time_limit is None:
        doubts += _doubt_terminals(recording, last, terminated, final)
    elif time_limit < math.inf:
        timed_out = (_steps_taken(last) % int(time_limit) == 0) & ~final
        last |= timed_out
        if "truncated" not in recording:
            terminated &= ~timed_out
    return Ends(last, terminated, final, jumped, doubts)


def _require_marks(recording: Recording, time_limit: float | None) -> None:
    if time_limit is not None or "terminated" in recording or "truncated" in recording:
        return
    if "done" in recording:
        raise InputError(
            f"{recording.fields['done',].label()} in {recording.source} does not tell terminal "
            "states from time-outs. Name it in columns as 'terminated' or as 'truncated' if it is "
            "always that, or give the time_limit of an episode."
        )
    if not any(role in recording for role in SHOW_TIME_OUTS):
        raise InputError(
            f"nothing in {recording.source} says where an episode ends. Name a column for "
            "'episode', 'step', 'terminated' or 'truncated', or give the time_limit of an episode, "
            "which is inf for one unbroken run."
        )


def _blank_steps(recording: Recording) -> np.ndarray:
    """Flag the rows that have neither an action nor a reward."""
    blank = np.isnan(recording.column("reward"))
    if "next_observation" in recording:
        return np.zeros_like(blank)
    actions = recording.fields["action",].values.reshape(len(recording), -1)
    blank[blank] = np.isnan(actions[blank]).all(-1)
    return blank


def _final_rows(blank: np.ndarray, last: np.ndarray, parted: np.ndarray) -> np.ndarray:
    """Blank rows hold final observations if every episode closes with one. Else they are gaps."""
    follows = np.append(False, ~(parted | blank)[:-1])  # a step of the same episode
    final = blank & follows & (last | np.append(False, last[:-1]))
    unclosed = (last & ~final)[:-1] & ~final[1:]  # the log itself may stop anywhere
    return np.zeros_like(blank) if unclosed.any() else final


def _steps_taken(last: np.ndarray) -> np.ndarray:
    """Count each row's place in its episode, from 1."""
    stops = np.flatnonzero(last) + 1
    lengths = np.diff(stops, prepend=0)
    return np.arange(1, len(last) + 1) - np.repeat(stops - lengths, lengths)


def _doubt_terminals(
    recording: Recording, last: np.ndarray, terminated: np.ndarray, final: np.ndarray
) -> Iterator[str]:
    """Object where time-outs may hide among the terminal flags, or have no mark at all."""
    if "truncated" in recording or "done" in recording or "terminated" not in recording:
        return
    label = recording.fields["terminated",].label()
    stops = np.flatnonzero(last)
    lengths = np.diff(stops, prepend=-1)
    longest = terminated[stops[(lengths == lengths.max()) & ~final[stops]]]
    if len(longest) > 1 and longest.all():
        raise InputError(
            f"{label} in {recording.source} is set at the end of all {len(longest)} longest "
            f"episodes, after {lengths.max()} steps, so it seems to mark time-outs too. Give "
            f"time_limit={lengths.max()} if so, and time_limit=inf if they are terminal states."
        )
    if not any(role in recording for role in SHOW_TIME_OUTS):
        yield (
            f"only {label} ends the episodes of {recording.source}, so one that timed out would "
            "run into the next. Add 'timeouts', or give the time_limit, which is inf if none."
        )
