"""Logs whose marks may hide a time-out or a reset. They are refused, or lose the rows in doubt."""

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


def require_time_outs_shown(
    recording: Recording, last: np.ndarray, terminated: np.ndarray, final: np.ndarray
) -> None:
    """Refuse where time-outs may hide among the terminal flags, or have no mark at all."""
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
        raise InputError(
            f"only {label} ends the episodes of {recording.source}, so one that timed out would "
            "run into the next. Add 'timeouts', or give the time_limit, which is inf if none."
        )


def rows_across_resets(
    recording: Recording, last: np.ndarray, terminated: np.ndarray, jumped: np.ndarray
) -> Iterator[tuple[np.ndarray, str]]:
    """Where next observations lead from each episode into the following one, yield the suspects."""
    stops = np.flatnonzero(last[:-1])
    if not len(stops) or jumped[stops].any():
        return
    is_zero = recording.column("reward") == 0
    if is_zero[stops + 1].all():
        yield (
            stops + 1,
            "this row starts where the last episode ended and has a reward of 0, like the first of "
            "every later episode. That is how a Gymnasium vector environment's reset looks",
        )
    if len(time_outs := stops[~terminated[stops]]) and (
        not is_zero[stops + 1].all() or is_zero.mean() > 0.5
    ):
        yield (
            time_outs,
            "the next observation is the following episode's first, as at every time-out. That "
            "is a reset's, unless the system ran on",
        )
