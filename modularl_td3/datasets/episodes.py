"""Where a log's episodes end, and which of the ends are terminal."""

import math
from typing import NamedTuple

import numpy as np

from modularl_td3.datasets.checks import (
    SHOW_TIME_OUTS,
    require_marks,
    require_time_outs_shown,
    rows_across_resets,
)
from modularl_td3.datasets.faults import read_flags
from modularl_td3.datasets.order import begin_late, episode_changes, jumps, step_breaks
from modularl_td3.datasets.recording import Recording
from modularl_td3.errors import InputError


class Ends(NamedTuple):
    """One flag for each row of the file."""

    last: np.ndarray
    terminated: np.ndarray
    final: np.ndarray  # the row holds only its episode's final observation
    jumps: np.ndarray  # its next observation is not the following row's observation
    dropped: np.ndarray  # its transition may be false
    unlinked: int  # jumps inside a marked episode
    doubts: list[str]  # what the user should be warned of


def find_ends(recording: Recording, *, time_limit: float | None, split_gaps: bool) -> Ends:
    require_marks(recording, time_limit)
    doubts: list[str] = []
    suspects: list[tuple[np.ndarray, str]] = []
    blank = _blank_steps(recording)
    terminated, truncated, done = (
        read_flags(recording, role, blank) for role in ("terminated", "truncated", "done")
    )
    last, jumped = terminated | truncated | done, np.zeros(len(recording), bool)
    parted, gaps = np.zeros_like(last), np.zeros_like(last)
    last[-1] = parted[-1] = jumped[-1] = True
    if "episode" in recording:
        parted[:-1] = episode_changes(recording)
    if "step" in recording:
        falls, gaps[:-1] = step_breaks(recording, last | parted, split_gaps=split_gaps)
        parted[:-1] |= falls | gaps[:-1]
    last |= parted
    if "terminated" not in recording:
        terminated = done & ~truncated
    elif not recording.from_gymnasium and truncated.any() and terminated[truncated].all():
        raise InputError(
            f"{recording.place(int(truncated.argmax()))}: this time-out is flagged as terminal "
            f"too, like all the others. If {recording.fields['terminated',].label()} marks any "
            "end, give columns={'terminated': [], 'done': that name}. If these are terminal "
            "states, give columns={'truncated': []} and time_limit=inf."
        )
    final = _final_rows(blank, last, parted)
    if final.any():
        before = np.flatnonzero(final) - 1
        terminated[before] |= terminated[before + 1] & ~truncated[before]
        terminated[final], last[final], last[before] = False, True, True
    unmarked = np.zeros_like(last)
    if "next_observation" in recording:
        jumped[:-1] = jumps(recording)
        unmarked = jumped & ~last
        last |= jumped
        has_marks = any(role in recording for role in SHOW_TIME_OUTS[:-1])
        if unmarked.any() and has_marks and not recording.any_order:
            gaps |= unmarked
            doubts.append(
                f"{recording.place(int(unmarked.argmax()))}: the next observation is not that of "
                f"the following row, though no episode ends here ({unmarked.sum():,} such gaps in "
                "all). The episode is cut at each, as at a time-out."
            )
    if time_limit is None:
        require_time_outs_shown(recording, last, terminated, final)
    elif time_limit < math.inf:
        timed_out = (_steps_taken(last) % int(time_limit) == 0) & ~final
        last |= timed_out
        if "truncated" not in recording and terminated[timed_out].all():
            # The flag may mark time-outs too, and only an episode's length tells them apart.
            unsure = terminated & ~timed_out & _lacking_rows(recording, last, gaps, final)
            why = "this episode lacks earlier rows, so time_limit cannot tell if it timed out"
            suspects += [(np.flatnonzero(unsure), why)] * bool(unsure.any())
            terminated &= ~unsure
        if "truncated" not in recording:
            terminated &= ~timed_out
    if "next_observation" in recording and not recording.from_gymnasium:
        suspects += rows_across_resets(recording, last, terminated, jumped)
    dropped = np.zeros_like(last)
    for rows, why in suspects:
        dropped[rows] = True
        doubts.append(
            f"{recording.place(int(rows[0]))}: {why}. {len(rows):,} such rows are left out."
        )
    return Ends(last, terminated, final, jumped, dropped, int(unmarked.sum()), doubts)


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


def _lacking_rows(
    recording: Recording, last: np.ndarray, gaps: np.ndarray, final: np.ndarray
) -> np.ndarray:
    """Flag the last row of each episode of which the log has lost earlier rows."""
    stops = np.flatnonzero(last)
    starts = np.append(0, stops[:-1] + 1)
    lacking = np.append(False, gaps[stops[:-1]])
    if "step" in recording:
        others = ~lacking & ~final[starts]
        lacking[others] = begin_late(recording, starts[others])
    flags = np.zeros_like(last)
    flags[stops] = lacking
    return flags
