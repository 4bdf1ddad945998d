"""Random streams of transitions, and what plain Python loops make of them."""

import io
from dataclasses import dataclass
from itertools import pairwise

import torch
from hypothesis import strategies as st
from tensordict import TensorDict

from modularl_td3.replay.pipeline import Replay
from modularl_td3.settings.declaration import settings_of
from modularl_td3.settings.replay import ReplaySettings


@dataclass
class Stream:
    rewards: list[list[int]]  # [env][time]
    ends: list[list[str]]  # "", "terminated" or "truncated"
    cuts: tuple[int, ...] = ()

    @property
    def length(self):
        return len(self.rewards[0])

    def whole(self):
        """Every step is recognisable: its observation is 1000 * env + time."""
        envs = len(self.rewards)
        observation = (1000.0 * torch.arange(envs)[:, None] + torch.arange(self.length))[..., None]
        terminated, truncated = (
            torch.tensor([[end == kind for end in env] for env in self.ends])[..., None]
            for kind in ("terminated", "truncated")
        )
        after = {
            "observation": observation + 0.5,
            "reward": torch.tensor(self.rewards, dtype=torch.float32)[..., None],
            "terminated": terminated,
            "truncated": truncated,
            "done": terminated | truncated,
        }
        return TensorDict(
            observation=observation, action=-observation, next=after, batch_size=[envs, self.length]
        )

    def batches(self):
        whole = self.whole()
        edges = [0, *self.cuts, self.length]
        return [whole[:, start:end].clone() for start, end in pairwise(edges)]

    def row(self, env, time, n_steps=1, gamma=1.0, cut=False):
        """One n-step row. A window that the stream's end shortens counts as truncated."""
        last, reward = time, self.rewards[env][time]
        while last - time + 1 < n_steps and last + 1 < self.length and not self.ends[env][last]:
            last += 1
            reward += gamma ** (last - time) * self.rewards[env][last]
        end = self.ends[env][last]
        if (cut or time + n_steps > self.length) and last == self.length - 1:
            end = end or "truncated"
        flags = (end == "terminated", end == "truncated", bool(end))
        name = 1000 * env + time
        return (name, -name, 1000 * env + last + 0.5, reward, *flags, last - time + 1)

    def steps(self):
        return [(env, time) for time in range(self.length) for env in range(len(self.rewards))]

    def success_steps(self, window):
        copied, episodes = [], [[] for _ in self.rewards]
        for env, time in self.steps():
            episodes[env].append((env, time))
            if self.rewards[env][time] > 0:
                copied += episodes[env][-window:]
            if self.ends[env][time]:
                episodes[env] = []
        return copied


@st.composite
def streams(draw):
    envs, length = draw(st.integers(1, 4)), draw(st.integers(1, 24))

    def grid(values):
        row = st.lists(st.sampled_from(values), min_size=length, max_size=length)
        return [draw(row) for _ in range(envs)]

    cuts = sorted(draw(st.lists(st.integers(0, length), max_size=6)))
    return Stream(grid([0, 0, -1, -3, 1, 2]), grid([""] * 6 + ["terminated", "truncated"]), cuts)


def as_rows(flat):
    """Turn a flat batch into tuples like those of `Stream.row`."""
    after = ("observation", "reward", "terminated", "truncated", "done")
    columns = [flat["observation"], flat["action"], *(flat["next", key] for key in after)]
    columns.append(flat.get("steps_to_next_obs", torch.ones(len(flat))))
    return list(zip(*(column.flatten().tolist() for column in columns), strict=True))


def slots(buffer):
    return as_rows(buffer[:]) if len(buffer) else []


def ring(rows, capacity):
    """What each slot holds after writing the rows one by one."""
    held = {}
    for number, row in enumerate(rows):
        held[number % capacity] = row
    return list(held.values())


def through_disk(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def make_replay(example, relabel=None, **given):
    """Takes the settings and the other arguments of `Replay` alike."""
    settings = {name: given.pop(name) for name in given.keys() & settings_of(ReplaySettings).keys()}
    settings["hindsight"] = relabel.goals if relabel else 0
    given = {"capacity": 100, "batch_size": 4, "gamma": 0.5, "hindsight": relabel} | given
    return Replay(ReplaySettings(**settings), example, **given)
