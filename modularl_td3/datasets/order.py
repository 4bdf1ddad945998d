"""What a log's episode numbers, step counts and next observations say about its rows' order."""

import numpy as np

from modularl_td3.datasets.faults import blocks
from modularl_td3.datasets.recording import Recording
from modularl_td3.errors import InputError

GAP = 1.5  # usual intervals; a clock's jitter stays below, and one lost row makes 2


def in_episode_order(recording: Recording) -> Recording:
    """Put each episode's rows together, as those of several environments may alternate."""
    if "episode" not in recording:
        return recording
    starts = np.append(0, np.flatnonzero(episode_changes(recording)) + 1)
    ids = recording.fields["episode",].values[starts].reshape(len(starts), -1)
    _, firsts, labels = np.unique(ids, axis=0, return_index=True, return_inverse=True)
    together = len(firsts) == len(starts)
    if "step" not in recording and together:
        return recording
    # Each row's episode, as the row where that first appears.
    episodes = np.repeat(starts[firsts[labels.reshape(-1)]], np.diff(starts, append=len(recording)))
    if "step" in recording:
        steps = recording.column("step")
        if together and ((steps[1:] > steps[:-1]) | (episodes[1:] != episodes[:-1])).all():
            return recording
        order = np.lexsort((steps, episodes))
        # Where a step repeats, one number stands for several episodes, and only the file's order
        # tells them apart.
        if not ((np.diff(steps[order]) == 0) & (np.diff(episodes[order]) == 0)).any():
            return recording.reordered(order)
    elif not any(role in recording for role in ("truncated", "done", "next_observation")):
        again = int(starts[np.argmax(episodes[starts] != starts)])
        raise InputError(
            f"{recording.place(again)}: an earlier episode's number comes again, for its next "
            "step or for a new episode. Name a step column too, or give each episode its own "
            "number and keep its rows together."
        )
    return recording if together else recording.reordered(np.argsort(episodes, kind="stable"))


def episode_changes(recording: Recording) -> np.ndarray:
    """For each row but the last, whether the next has another episode number."""
    ids = recording.fields["episode",].values.reshape(len(recording), -1)
    return (ids[1:] != ids[:-1]).any(-1)


def step_breaks(
    recording: Recording, ended: np.ndarray, *, split_gaps: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For each row but the last: whether the count starts again after it, and whether it skips."""
    field, steps = recording.fields["step",], recording.column("step").astype(np.float64)
    rises, inside = np.diff(steps), ~ended[:-1]
    rising = rises[inside & (rises > 0)]
    # The lower median: in a short log, a gap must not pass for the usual interval.
    usual = np.quantile(rising, 0.5, method="lower") if len(rising) else np.inf
    falls = inside & (rises < 0)
    if "episode" not in recording and falls.sum() > len(rising):
        raise InputError(
            f"{recording.place(int(falls.argmax()) + 1)}: {field.label()} falls, as in most rows. "
            "Sort the rows by time, or name an episode column too."
        )
    skips = inside & ((rises > GAP * usual) | (rises == 0))
    if skips.any() and not split_gaps:
        row = int(skips.argmax()) + 1
        fault = "a row is repeated" if steps[row] == steps[row - 1] else "rows are missing"
        raise InputError(
            f"{recording.place(row)}: {field.label()} rises by {rises[row - 1]:.4g}, "
            f"where {usual:.4g} is usual, so {fault}. Correct the log, or set split_gaps to end "
            "an episode at each such gap."
        )
    return falls, skips


def begin_late(recording: Recording, starts: np.ndarray) -> np.ndarray:
    """For each first row of an episode, whether its step is past that at which most begin."""
    steps = recording.column("step").astype(np.float64)
    rises = np.diff(steps)
    if rises.min(initial=0) < 0 < rises.max(initial=0):  # or else it is a clock that runs on
        late = steps[starts] - steps.min() > np.median(rises[rises > 0]) / 2
        if late.mean() <= 0.5:
            return late
    return np.zeros(len(starts), bool)


def jumps(recording: Recording) -> np.ndarray:
    """For each row but the last, whether its next observation differs from the following row's."""
    differs = np.zeros(len(recording) - 1, bool)
    following = recording.entries("next_observation")
    for keys, field in recording.entries("observation").items():
        later, recorded = field.values[1:], following[keys].values[:-1]
        for block in blocks(later):
            unequal = np.flatnonzero(later[block] != recorded[block])
            differs[block.start + unequal // later[0].size] = True
    return differs
