"""Small logs in every format, and the transitions that they stand for."""

import numpy as np
import pandas as pd
import pytest

# Three episodes: a time-out after 3 steps, a terminal state after 2, and 2 steps that just stop.
EPISODES = [(3, "truncated"), (2, "terminated"), (2, None)]


def steps(episodes=EPISODES):
    """One dict a step. The observation is (10 × episode + step, 0.5), so every row differs."""
    return [
        {
            "episode": episode,
            "step": step,
            "observations": [10.0 * episode + step, 0.5],
            "next_observations": [10.0 * episode + step + 1, 0.5],
            "actions": [step / 8 - 0.25],
            "rewards": -0.5 * step - episode,
            "terminals": int(step == length - 1 and end == "terminated"),
            "timeouts": int(step == length - 1 and end == "truncated"),
            "last": step == length - 1,
        }
        for episode, (length, end) in enumerate(episodes)
        for step in range(length)
    ]


def arrays(rows=None, without=("episode", "step")):
    rows = steps() if rows is None else rows
    names = [name for name in rows[0] if name not in (*without, "last")]
    return {name: np.array([row[name] for row in rows]) for name in names}


def save(path, named):
    """Save arrays by the path's suffix. A table has a column for each number, as in actions_0."""
    if path.suffix == ".npz":
        np.savez(path, **named)
    elif path.suffix == ".h5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.update(named)
    else:
        table = pd.DataFrame(
            {
                f"{name}_{index}" if values.ndim > 1 else name: column
                for name, values in named.items()
                for index, column in enumerate(values.reshape(len(values), -1).T)
            }
        )
        table.to_csv(path, index=False) if path.suffix == ".csv" else table.to_parquet(path)
    return path


def table_columns(named):
    roles = ("observations", "next_observations", "actions")
    return {role: f"{role}_*" for role in roles if role in named}


def summary(transitions):
    """Each row as (observation, action, reward, next observation, end), from the first numbers."""
    after = transitions["next"]
    assert (after["done"] == after["terminated"] ^ after["truncated"]).all()
    assert transitions["is_init"].flatten().tolist() == [True, *after["done"].flatten()[:-1]]
    ends = [
        "terminated" if terminated else "truncated" if truncated else None
        for terminated, truncated in zip(after["terminated"], after["truncated"], strict=True)
    ]
    values = (transitions["observation"], transitions["action"], after["reward"])
    firsts = [each[:, 0].tolist() for each in (*values, after["observation"])]
    return list(zip(*firsts, ends, strict=True))


def expected(rows=None, *, has_next=True):
    """The summary of `steps`, worked out a row at a time."""
    result = []
    for row in steps() if rows is None else rows:
        end = "terminated" if row["terminals"] else "truncated" if row["last"] else None
        now, following = row["observations"][0], row["next_observations"][0]
        if has_next or end is None:
            result.append((now, row["actions"][0], row["rewards"], following, end))
        elif end == "terminated":
            result.append((now, row["actions"][0], row["rewards"], now, end))
        elif row["step"]:
            result[-1] = (*result[-1][:-1], "truncated")
    return result
