"""Logs whose marks may hide a time-out or a reset. They are refused, or read with a warning."""

from collections.abc import Iterator

import numpy as np

from modularl_td3.datasets.recording import Recording
from modularl_td3.errors import InputError

# Any of these shows where an episode stops without a terminal state.
SHOW_TIME_OUTS = ("truncated", "done", "episode", "step", "next_observation")


def require_marks(recording: Recording, time_limit: float | None) -> None:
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
            f"nothing in {recording.source} says where an episode ends. Name an 'episode', "
            "'step', 'terminated' or 'truncated' in columns, or give the time_limit of an episode, "
            "which is inf for one unbroken run."
        )


def doubt_terminals(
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


def doubt_lengths(recording: Recording, unsure: np.ndarray) -> Iterator[str]:
    if unsure.any():
        yield (
            f"{recording.place(int(unsure.argmax()))}: this episode lacks earlier rows, so "
            f"time_limit cannot tell if it timed out ({unsure.sum():,} such episodes in all). "
            "Each is read as a time-out. A 'truncated' column would settle it."
        )


def doubt_resets(
    recording: Recording, last: np.ndarray, terminated: np.ndarray, jumped: np.ndarray
) -> Iterator[str]:
    """Object where next observations lead from each episode straight into the following one."""
    stops = np.flatnonzero(last[:-1])
    if len(stops) < 2 or jumped[stops].any():
        return
    place, is_zero = recording.place, recording.column("reward") == 0
    if is_zero[stops + 1].all() and is_zero.mean() <= 0.5:
        yield (
            f"{place(int(stops[0]) + 1)}: this row starts where the last episode ended and has a "
            "reward of 0, like the first of every later episode. If these are the steps in which "
            "a Gymnasium vector environment resets, they join two episodes. Remove them."
        )
    elif not terminated[stops].all():
        yield (
            f"{place(int(stops[terminated[stops].argmin()]))}: the next observation is the "
            "following episode's first, as at every time-out. That is right if the system ran on. "
            "If it was reset, log the episode's final observation, or leave the next observations "
            "out with columns={'next_observation': []}."
        )
