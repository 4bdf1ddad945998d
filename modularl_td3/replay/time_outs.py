"""Leaving out the steps that a time limit cut, for envs that do not report where those led."""

import torch
from tensordict import TensorDictBase

from modularl_td3.columns import Columns
from modularl_td3.errors import InputError
from modularl_td3.replay.steps import (
    DONE,
    TERMINATED,
    TRUNCATED,
    Holding,
    as_batch,
    columns_of,
    extent,
)


class DropTimeOuts(Holding):
    """Each episode that timed out is stored as if it had been truncated one step earlier.

    The step before the time-out has a true next observation, so n-step windows end there. A copy
    of it takes the time-out's row, which keeps shapes free of the data and a GPU unsynchronised.
    The newest step of every env waits for the next batch, which shows whether it was the last.
    """

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        steps = self.after_held(columns_of(batch))
        steps = _without_time_outs(steps if self.held else _with_true_start(steps))
        self.held = {key: value[:, -1:] for key, value in steps.items()}
        return as_batch({key: value[:, :-1] for key, value in steps.items()})

    flush = Holding.release


def _timed_out(steps: Columns) -> torch.Tensor:
    return (steps[TRUNCATED] & ~steps[TERMINATED]).reshape(extent(steps))


def _without_time_outs(steps: Columns) -> Columns:
    """The first step must be a true one, even if it is marked as truncated."""
    lost = _timed_out(steps)
    lost[:, 0] = False
    _truncate(steps, lost.roll(-1, dims=1))
    num_envs, length = lost.shape
    env = torch.arange(num_envs, device=lost.device)[:, None]
    last_kept = (torch.arange(length, device=lost.device) * ~lost).cummax(1).values
    return {key: value[env, last_kept] for key, value in steps.items()}


def _with_true_start(steps: Columns) -> Columns:
    """An env that times out at once has no step to repeat, and takes another's."""
    lost = _timed_out(steps)
    lost[:, 1:] = False
    if lost[:, 0].all():
        raise InputError(
            "Every episode timed out at its first step, so drop_time_outs leaves nothing to learn "
            "from. Lengthen the episodes."
        )
    donor = lost[:, 0].long().argmin()
    for value in steps.values():
        value[lost] = value[donor, 0].clone()
    _truncate(steps, lost)
    return steps


def _truncate(steps: Columns, where: torch.Tensor) -> None:
    where = where.reshape(steps[DONE].shape)
    steps[TRUNCATED] = steps[TRUNCATED] | (where & ~steps[DONE])
    steps[DONE] = steps[DONE] | where
