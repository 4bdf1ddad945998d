"""N-step returns that run across batches, and never across envs or episodes."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from modularl_td3 import checks
from modularl_td3.columns import Columns
from modularl_td3.errors import InputError
from modularl_td3.replay.steps import (
    DONE,
    REWARD,
    STEPS,
    TRUNCATED,
    columns_of,
    entry,
    extent,
    join,
    nest,
    unnest,
)


class NStep:
    """Turn consecutive [env, time] batches of one-step transitions into n-step ones.

    A step's window is the step itself and those after it: `n_steps` in all, or fewer if the episode
    ends first. ("next", "reward") becomes the window's discounted sum, the rest of "next" comes
    from the window's last step, and "steps_to_next_obs" is its length k, for a discount of γ^k.

    The last `n_steps - 1` steps of every env wait for the next batch, finished or not, so that
    shapes never depend on data. The first outputs are shorter by as much, and may be empty.

    >>> reward, done = torch.ones(1, 4, 1), torch.zeros(1, 4, 1, dtype=torch.bool)
    >>> batch = TensorDict({"next": {"reward": reward, "done": done}}, batch_size=[1, 4])
    >>> nstep = NStep(3, gamma=0.5)
    >>> nstep(batch)["next", "reward"].flatten().tolist()
    [1.75, 1.75]
    >>> nstep.flush()["steps_to_next_obs"].flatten().tolist()
    [2, 1]
    """

    def __init__(self, n_steps: int, gamma: float) -> None:
        checks.count("n_steps", n_steps, least=1)
        if not 0 <= gamma <= 1:
            raise InputError(f"gamma is {gamma!r}, but must be between 0 and 1.")
        self.n_steps = n_steps
        self.gamma = gamma
        self._held: Columns = {}
        self._env_shape: tuple[int, ...] = ()

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        if STEPS in batch:
            raise InputError(f"The batch already has {STEPS!r}. Apply NStep only once.")
        for key in (REWARD, DONE):
            entry(batch, key)
        rows = self.push(columns_of(batch))
        self._env_shape = tuple(batch.batch_size[:-1])
        return self._as_batch(rows, device=batch.device, names=batch.names)

    def flush(self) -> TensorDictBase:
        """Return the waiting steps as if every episode was truncated now, and forget them."""
        rows = self.drain()
        if not rows:
            return TensorDict(batch_size=[*self._env_shape, 0])
        return self._as_batch(rows, device=rows[DONE].device)

    def push(self, steps: Columns) -> Columns:
        """Do what a call does, on [env, time, ...] columns."""
        steps = join(self._held, steps, restart="flush()")
        ready = max(extent(steps)[1] - (self.n_steps - 1), 0)
        self._held = {k: v[:, ready:] for k, v in steps.items()} if self.n_steps > 1 else {}
        return self._windows(steps, ready)

    def drain(self) -> Columns:
        """Do what `flush` does, and return columns: none if no step is waiting."""
        steps = {key: value.clone() for key, value in self._held.items()}
        self._held = {}
        if not steps or not extent(steps)[1]:
            return {}
        if TRUNCATED in steps:
            steps[TRUNCATED][:, -1] |= ~steps[DONE][:, -1].view_as(steps[TRUNCATED][:, -1])
        steps[DONE][:, -1].fill_(True)
        return self._windows(steps, extent(steps)[1])

    def state_dict(self) -> dict[str, Any]:
        held = nest({key: value.clone() for key, value in self._held.items()})
        return {"held": held, "env_shape": list(self._env_shape)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._held = {key: value.clone() for key, value in unnest(state["held"]).items()}
        self._env_shape = tuple(state["env_shape"])

    def _windows(self, steps: Columns, count: int) -> Columns:
        """Return the n-step rows of the first `count` steps."""
        num_envs, length = extent(steps)
        device = steps[DONE].device
        offset = torch.arange(self.n_steps, device=device)
        start = torch.arange(count, device=device)
        # Only `drain` reaches past the last step, which it has made an episode's end.
        window = (start[:, None] + offset).clamp(max=length - 1)  # [time, n]

        ends = steps[DONE].reshape(num_envs, length)[:, window].long()  # [env, time, n]
        inside = ends.cumsum(-1) == ends  # no end before this step
        k = inside.sum(-1)

        rewards = steps[REWARD][:, window]  # [env, time, n, ...]
        trailing = (None,) * (rewards.ndim - 3)
        dtype = torch.promote_types(rewards.dtype, torch.float32)
        discounted = rewards * (self.gamma ** offset.to(dtype))[:, *trailing]

        last = (torch.arange(num_envs, device=device)[:, None], start + k - 1)
        rows = {
            key: value[last] if isinstance(key, tuple) and key[0] == "next" else value[:, :count]
            for key, value in steps.items()
            if key != REWARD
        }
        rows[REWARD] = discounted.where(inside[..., *trailing], 0).sum(2)
        rows[STEPS] = k[..., None]
        return rows

    def _as_batch(self, rows: Columns, **options: Any) -> TensorDictBase:
        entries = {k: v.reshape(*self._env_shape, *v.shape[1:]) for k, v in rows.items()}
        return TensorDict(entries, batch_size=[*self._env_shape, extent(rows)[1]], **options)
