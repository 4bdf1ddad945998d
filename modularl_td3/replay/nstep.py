"""N-step returns that run across batches, and never across envs or episodes."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, unravel_key
from torch import Tensor

from modularl_td3 import checks
from modularl_td3.columns import STEPS, Columns, Key
from modularl_td3.errors import InputError
from modularl_td3.replay.layout import Groups, Layout, load_groups, save_groups
from modularl_td3.replay.steps import (
    DONE,
    REWARD,
    cloned,
    columns_of,
    entry,
    extent,
    join,
    nest,
    unnest,
)
from modularl_td3.replay.streams import Streams, concatenated, with_cuts

Group = tuple[str, ...]  # the names between "next" and an entry: () or, say, ("agents",)


class NStep:
    """Turn consecutive [env, time] batches of one-step transitions into n-step ones.

    A step's window is the step itself and those after it: `n_steps` in all, or fewer if the episode
    ends first. ("next", "reward") becomes the window's discounted sum, the rest of "next" comes
    from the window's last step, and "steps_to_next_obs" is its length k, for a discount of γ^k.

    The last `n_steps - 1` steps of every env wait for the next batch, finished or not, so that
    shapes never depend on data. The first outputs are shorter by as much, and may be empty.
    Batches of several workers are kept apart by their ("collector", "traj_ids").

    Every entry named "reward" under "next" is summed, at any depth, or else those in `reward_keys`,
    which are given without "next". A group such as "agents" gets its own "steps_to_next_obs",
    shaped as its reward, and an agent with its own "done" flag gets its own windows.

    >>> reward, done = torch.ones(1, 4, 1), torch.zeros(1, 4, 1, dtype=torch.bool)
    >>> batch = TensorDict({"next": {"reward": reward, "done": done}}, batch_size=[1, 4])
    >>> nstep = NStep(3, gamma=0.5)
    >>> nstep(batch)["next", "reward"].flatten().tolist()
    [1.75, 1.75]
    >>> nstep.flush()["steps_to_next_obs"].flatten().tolist()
    [2, 1]
    """

    def __init__(self, n_steps: int, gamma: float, *, reward_keys: list[Key] | None = None) -> None:
        checks.count("n_steps", n_steps, least=1)
        checks.fraction("gamma", gamma)
        if reward_keys is not None and not (isinstance(reward_keys, list) and reward_keys):
            raise InputError(
                f"reward_keys is {reward_keys!r}, but must be a list such as [('agents', 'cost')]."
            )
        self.reward_keys = reward_keys
        self.n_steps = n_steps
        self.gamma = gamma
        self._held: Columns = {}
        self._env_shape: tuple[int, ...] = ()
        self._groups: Groups = ()
        self._streams = Streams()

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        """Take the next [env, time] batch, and return the n-step transitions that it completes."""
        if STEPS in batch:
            raise InputError(f"The batch already has {STEPS!r}. Apply NStep only once.")
        steps = columns_of(batch)
        for key in (*(self._rewards(steps) or [REWARD]), *(_done_keys(steps).values() or [DONE])):
            entry(batch, key)
        rows = concatenated(
            [*self._streams.switch(self, steps), self.push(with_cuts(steps))], dim=1
        )
        self._groups = Layout.of(batch).groups
        self._env_shape = tuple(batch.batch_size[:-1])
        return self._as_batch(rows, device=batch.device, names=batch.names)

    def flush(self) -> TensorDictBase:
        """Return the waiting steps as if every episode was truncated now, and forget them."""
        rows = concatenated(self._streams.drain(self), dim=1)
        if not rows:
            return TensorDict(batch_size=[*self._env_shape, 0])
        return self._as_batch(rows, device=next(iter(rows.values())).device)

    def push(self, steps: Columns) -> Columns:
        """Do what a call does, on [env, time, ...] columns."""
        steps = join(self._held, steps, restart="flush()")
        ready = max(extent(steps)[1] - (self.n_steps - 1), 0)
        self._held = {k: v[:, ready:] for k, v in steps.items()} if self.n_steps > 1 else {}
        return self._windows(steps, ready)

    def drain(self) -> Columns:
        """Do what `flush` does, and return columns: none if no step is waiting."""
        steps = cloned(self._held)
        self._held = {}
        if not steps or not extent(steps)[1]:
            return {}
        for group, key in _done_keys(steps).items():
            done = steps[key][:, -1]
            if (truncated := steps.get(("next", *group, "truncated"))) is not None:
                truncated[:, -1] |= ~done.view_as(truncated[:, -1])
            done.fill_(True)
        return self._windows(steps, extent(steps)[1])

    def first_windows(self, steps: Columns) -> Columns:
        """Return the n-step row of each env's first step, from [env, n_steps, ...] columns."""
        return self._windows(steps, 1)

    def state_dict(self) -> dict[str, Any]:
        return self.held() | self._streams.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.hold(state)
        self._streams.load_state_dict(state)

    def held(self) -> dict[str, Any]:
        held = nest(cloned(self._held))
        return {"held": held, "env_shape": list(self._env_shape), **save_groups(self._groups)}

    def hold(self, state: dict[str, Any]) -> None:
        self._held = cloned(unnest(state["held"]))
        self._env_shape = tuple(state["env_shape"])
        self._groups = load_groups(state)

    def _rewards(self, steps: Columns) -> list[tuple[str, ...]]:
        if self.reward_keys is not None:
            return [unravel_key(("next", key)) for key in self.reward_keys]
        named = [key for key in steps if _is_next(key) and "reward" in key]
        # What the step itself has too is an observation, such as the reward before.
        return [tuple(key) for key in named if key == REWARD or key[1:] not in steps]

    def _length_shapes(self, steps: Columns) -> dict[Key, tuple[tuple[str, ...], tuple[int, ...]]]:
        """For each entry of window lengths: the reward that it belongs to, and its shape."""
        lengths: dict[Key, Any] = {}
        for key in self._rewards(steps):
            group = key[1 : key.index("reward") if "reward" in key else -1]
            if group:
                lengths.setdefault((*group, STEPS), (key, steps[key].shape[2:]))
            else:
                lengths[STEPS] = (REWARD, (1,))
        # TorchRL's estimators look at the root, and need the reward's shape.
        only = next(iter(lengths.values())) if len(lengths) == 1 else (REWARD, (1,))
        return {STEPS: only} | lengths

    def _windows(self, steps: Columns, count: int) -> Columns:
        """Return the n-step rows of the first `count` steps."""
        windows = {
            group: _Windows(ends, count, self.n_steps) for group, ends in _ends(steps).items()
        }

        def windows_of(key: Key) -> _Windows:
            shape = steps[key].shape[2:] if key in steps else ()
            groups = [
                group
                for group, found in windows.items()
                if key[1 : 1 + len(group)] == group and shape[: len(found.agents)] == found.agents
            ]
            return windows[max(groups, key=len)]

        rewards = self._rewards(steps)
        rows = {
            key: windows_of(key).last(value) if _is_next(key) else value[:, :count]
            for key, value in steps.items()
            if key not in rewards
        }
        for key in rewards:
            rows[key] = windows_of(key).discounted_sum(steps[key], self.gamma)
        for name, (key, shape) in self._length_shapes(steps).items():
            k = windows_of(key).lengths
            rows[name] = _padded(k, 2 + len(shape)).expand(*k.shape[:2], *shape).contiguous()
        return rows

    def _as_batch(self, rows: Columns, **options: Any) -> TensorDictBase:
        entries = {k: v.reshape(*self._env_shape, *v.shape[1:]) for k, v in rows.items()}
        return Layout((*self._env_shape, extent(rows)[1]), self._groups).build(entries, **options)


class _Windows:
    """The windows of the first `count` steps, given where episodes end as [env, time, *agents]."""

    def __init__(self, ends: Tensor, count: int, n_steps: int) -> None:
        self.agents = ends.shape[2:]
        self._offset = torch.arange(n_steps, device=ends.device)
        start = torch.arange(count, device=ends.device)
        # Only `drain` reaches past the last step, which it has made an episode's end.
        self._steps = (start[:, None] + self._offset).clamp(max=ends.shape[1] - 1)  # [time, n]
        ends = ends[:, self._steps].long()  # [env, time, n, *agents]
        self._inside = ends.cumsum(2) == ends  # no end before this step
        self.lengths = self._inside.sum(2)
        self._last = _padded(start[None], self.lengths.ndim) + self.lengths - 1

    def last(self, values: Tensor) -> Tensor:
        index = _padded(self._last, values.ndim)
        return values.gather(1, index.expand(*index.shape[:2], *values.shape[2:]))

    def discounted_sum(self, rewards: Tensor, gamma: float) -> Tensor:
        rewards = rewards[:, self._steps]  # [env, time, n, ...]
        dtype = torch.promote_types(rewards.dtype, torch.float32)
        discounted = rewards * _padded(gamma ** self._offset.to(dtype), rewards.ndim - 2)
        return discounted.where(_padded(self._inside, rewards.ndim), 0).sum(2)


def _ends(steps: Columns) -> dict[Group, Tensor]:
    """Where episodes end: the env's as [env, time], and each group's as [env, time, *agents]."""
    flags = {group: steps[key].bool() for group, key in _done_keys(steps).items()}
    if () not in flags:  # the env's episode lasts as long as any agent's
        over = [_padded(flag, flag.ndim + 1).flatten(2).all(2) for flag in flags.values()]
        flags[()] = torch.stack(over).all(0)
    if flags[()].shape[2:].numel() != 1:
        raise InputError(
            f"{DONE!r} has shape {list(flags[()].shape[2:])} per step, but must be one flag. "
            "Keep the agents' flags in a group, such as ('next', 'agents', 'done')."
        )
    env = flags.pop(()).reshape(extent(steps))
    agents = {group: flag.squeeze(-1) if flag.ndim > 2 else flag for group, flag in flags.items()}
    return {(): env} | {group: flag | _padded(env, flag.ndim) for group, flag in agents.items()}


def _done_keys(steps: Columns) -> dict[Group, Key]:
    return {tuple(key[1:-1]): key for key in steps if _is_next(key) and key[-1] == "done"}


def _is_next(key: Key) -> bool:
    return isinstance(key, tuple) and key[0] == "next"


def _padded(tensor: Tensor, ndim: int) -> Tensor:
    return tensor[..., *(None,) * (ndim - tensor.ndim)]
