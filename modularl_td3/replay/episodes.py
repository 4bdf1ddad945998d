"""Holds back each env's steps until their episode is whole."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from modularl_td3.columns import Columns
from modularl_td3.replay.steps import DONE, cloned, extent, join, nest, require_alike, unnest


class Episodes(NamedTuple):
    """Steps as [row, ...], one episode after the other."""

    steps: Columns
    last: Tensor  # for each row, that of its episode's last step; on the CPU


class OpenEpisodes:
    """An episode that outlasts `longest` steps is handed on in parts.

    Each batch synchronises a GPU.
    """

    _held: Columns  # [env, time, ...]
    _end: int  # how many of those steps are filled
    _starts: Tensor  # of each env's open episode

    def __init__(self, longest: int) -> None:
        self.longest = longest
        self._forget()

    def push(self, steps: Columns) -> Episodes:
        """Take the next [env, time, ...] steps, and return the episodes that they complete."""
        num_envs, length = extent(steps)
        if not length:
            return Episodes({}, torch.zeros(0, dtype=torch.long))
        self._hold(steps)
        ends = steps[DONE].reshape(num_envs, length).to("cpu", torch.bool, copy=True)
        ends[:, -1] |= ~ends.any(1) & (self._end - self._starts >= self.longest)
        env, time = ends.nonzero().unbind(1)
        return self._release(env, time + self._end - length)

    def drain(self) -> Episodes:
        """Return the unfinished episodes, and forget them."""
        env = (self._starts < self._end).nonzero()[:, 0]
        episodes = self._release(env, torch.full_like(env, self._end - 1))
        self._forget()
        return episodes

    def state_dict(self) -> dict[str, Any]:
        first = min(self._starts.tolist(), default=0)
        held = {key: value[:, first : self._end].clone() for key, value in self._held.items()}
        return {"held": nest(held), "starts": self._starts - first}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._held = cloned(unnest(state["held"]))
        self._starts = state["starts"].to("cpu", copy=True)
        self._end = extent(self._held)[1] if self._held else 0

    def _forget(self) -> None:
        self._held, self._end, self._starts = {}, 0, torch.zeros(0, dtype=torch.long)

    def _hold(self, steps: Columns) -> None:
        num_envs, length = extent(steps)
        if self._held:
            require_alike(self._held, steps, restart="flush()")
        else:
            self._starts = torch.zeros(num_envs, dtype=torch.long)
        free = extent(self._held)[1] - self._end if self._held else 0
        if length <= free and all(v.dtype == self._held[k].dtype for k, v in steps.items()):
            for key, value in steps.items():
                self._held[key][:, self._end : self._end + length] = value.detach()
            self._end += length
            return
        # Doubling the capacity makes the copies cost a constant for each step.
        first = int(self._starts.min())
        open_steps = {key: value[:, first : self._end] for key, value in self._held.items()}
        steps = join(open_steps, steps, restart="flush()")
        self._held = {key: torch.cat([value, value], dim=1) for key, value in steps.items()}
        self._starts, self._end = self._starts - first, extent(steps)[1]

    def _release(self, env: Tensor, last: Tensor) -> Episodes:
        """`last` is the time of each episode's last step, sorted by env and then by time."""
        if not len(env):
            return Episodes({}, env)
        first = self._starts[env]
        first[1:] = torch.where(env[1:] == env[:-1], last[:-1] + 1, first[1:])
        self._starts.scatter_reduce_(0, env, last + 1, "amax")
        lengths = last + 1 - first
        episode = torch.repeat_interleave(lengths)
        last_row = lengths.cumsum(0)[episode] - 1
        time = last[episode] - (last_row - torch.arange(len(episode)))
        return Episodes({k: value[env[episode], time] for k, value in self._held.items()}, last_row)
