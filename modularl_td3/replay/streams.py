"""Tells apart the batches of several workers, which arrive in any order, by their trajectories."""

from typing import Any, Protocol

import torch
from torch import Tensor

from modularl_td3.columns import TRAJ_IDS, Columns
from modularl_td3.replay.steps import DONE, extent

MOST_WAITING = 64  # beyond that many, the stream that has waited longest counts as cut off
ENDED = -1


class Holder(Protocol):
    """Holds back the last steps of one stream of [env, time] batches."""

    def held(self) -> dict[str, Any]: ...
    def hold(self, state: dict[str, Any]) -> None: ...
    def drain(self) -> Columns: ...


class Streams:
    """Gives a holder the held steps that a batch goes on from, and sets the others aside."""

    def __init__(self) -> None:
        self._open: Tensor | None = None  # the trajectory that each held env is in, or ENDED
        self._waiting: list[dict[str, Any]] = []

    def switch(self, holder: Holder, steps: Columns) -> list[Columns]:
        """Prepare for these steps. Return the rows of a stream that has been given up, if any."""
        if TRAJ_IDS not in steps or not extent(steps)[1]:
            return []
        ids = steps[TRAJ_IDS].reshape(*extent(steps), -1)[..., 0].cpu()
        before, self._open = self._open, ids[:, -1].clone()
        if DONE in steps:
            self._open[steps[DONE][:, -1].reshape(len(ids), -1).bool().all(-1).cpu()] = ENDED
        if before is None or before.shape != self._open.shape:
            return []

        fits = [_fit(one, ids[:, 0]) for one in (*(s["open"] for s in self._waiting), before)]
        if max(fits) and fits[-1] == max(fits):  # the held steps fit best
            return []
        state, given_up = holder.held(), []
        self._waiting.append({"open": before, "held": state})
        if max(fits):
            holder.hold(self._waiting.pop(fits.index(max(fits)))["held"])
            return []
        if len(self._waiting) > MOST_WAITING:
            holder.hold(self._waiting.pop(0)["held"])
            given_up.append(holder.drain())
        holder.hold(state | {"held": {}})
        return given_up

    def drain(self, holder: Holder) -> list[Columns]:
        """Return the rows of every stream, and forget them."""
        rows = [holder.drain()]
        for stream in self._waiting:
            holder.hold(stream["held"])
            rows.append(holder.drain())
        self._open, self._waiting = None, []
        return rows

    def state_dict(self) -> dict[str, Any]:
        return {} if self._open is None else {"open": self._open, "waiting": list(self._waiting)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._open, self._waiting = state.get("open"), list(state.get("waiting", ()))


def with_cuts(steps: Columns) -> Columns:
    """Truncate where the trajectory changes: a collector may lay its workers' steps end to end."""
    if TRAJ_IDS not in steps or not extent(steps)[1]:
        return steps
    ids = steps[TRAJ_IDS].reshape(*extent(steps), -1)[..., 0]
    changes = ids != torch.cat([ids[:, 1:], ids[:, -1:]], dim=1)
    steps = dict(steps)
    for key in [key for key in steps if key[0] == "next" and key[-1] == "done"]:
        done = steps[key]
        cut = changes.reshape(*changes.shape, *[1] * (done.ndim - 2)) & ~done.bool()
        steps[key] = done.masked_fill(cut, True)
        if (truncated := steps.get(flag := (*key[:-1], "truncated"))) is not None:
            steps[flag] = truncated.masked_fill(cut.view_as(truncated), True)
    return steps


def concatenated(parts: list[Columns], dim: int) -> Columns:
    parts = [part for part in parts if part]
    if len(parts) < 2:
        return parts[0] if parts else {}
    return {key: torch.cat([part[key] for part in parts], dim) for key in parts[0]}


def _fit(open_ids: Tensor, first_ids: Tensor) -> int:
    """2 if the steps go on from these, 1 if these are whole episodes and go with any, or else 0."""
    ended = open_ids == ENDED
    return 1 if ended.all() else 2 * bool((ended | (open_ids == first_ids)).all())
