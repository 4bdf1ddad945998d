"""A replay buffer of the steps that led to a success, for sparse rewards."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from modularl_td3 import checks
from modularl_td3.columns import STEPS, Columns
from modularl_td3.errors import InputError
from modularl_td3.replay.ring import RingBuffer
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

Predicate = Callable[[TensorDictBase], Tensor]

SUCCESS = "counts_as_success"
ENDS_EPISODE = "ends_episode"
DEFAULT_WINDOW = 10


def positive_reward(batch: TensorDictBase) -> Tensor:
    return entry(batch, REWARD) > 0


class SuccessMemory(RingBuffer):
    """A replay buffer that keeps, for every success, the last `window` steps of its episode.

    The successful step is the last of its window. Each success copies its whole window, so a step
    that led to two successes is stored twice. Other keywords are `device`, `sampler` and
    `batch_size`. Each batch costs one GPU synchronisation, for the number of rows to copy.

    >>> from tensordict import TensorDict
    >>> reward, done = torch.tensor([[0.0, 0, 0, 1, 0]]), torch.zeros(1, 5, dtype=torch.bool)
    >>> batch = TensorDict(
    ...     step=torch.arange(5)[None], next={"reward": reward, "done": done}, batch_size=[1, 5]
    ... )
    >>> memory = SuccessMemory(100, window=3)
    >>> _ = memory.extend(batch)
    >>> memory[:]["step"].tolist()
    [1, 2, 3]
    """

    def __init__(
        self,
        capacity: int,
        *,
        window: int = DEFAULT_WINDOW,
        predicate: Predicate = positive_reward,
        **options: Any,
    ) -> None:
        checks.count("window", window, least=1)
        if not callable(predicate):
            raise InputError(f"predicate is {predicate!r}. Pass a function from a batch to bools.")
        super().__init__(capacity, **options)
        self.window = window
        self.predicate = predicate
        self._held: Columns = {}  # the last `window - 1` steps of every env

    def extend(self, batch: TensorDictBase) -> Tensor:
        """Take the next [env, time] batch, and return the slots that its successes filled."""
        if 0 in batch.batch_size:
            return self._slots(0, 0)
        if SUCCESS not in batch:
            if STEPS in batch:
                raise InputError(
                    "Success cannot be judged on n-step rewards. "
                    "Mark the batch first: memory.extend(nstep(memory.mark(batch)))."
                )
            batch = self.mark(batch)
        entry(batch, DONE)
        self._note_groups(batch)
        keys = self._keys()
        return self._slots(*self.record(columns_of(batch, keys and [*keys, SUCCESS])))

    def mark(self, batch: TensorDictBase) -> TensorDictBase:
        """Return a one-step batch with its successes marked, in a way that survives `NStep`."""
        return batch.copy().set(SUCCESS, self.judge(batch))

    def judge(self, batch: TensorDictBase) -> Tensor:
        """Return which steps of a one-step batch are successes."""
        verdict, shape = self.predicate(batch), batch.batch_size
        if not isinstance(verdict, Tensor):
            got = f"a {type(verdict).__name__}"
        elif verdict.dtype != torch.bool or verdict.shape not in (shape, (*shape, 1)):
            got = f"{verdict.dtype} of shape {list(verdict.shape)}"
        else:
            return verdict.reshape(shape)
        raise InputError(
            f"The success predicate returned {got}. "
            f"It must return a bool tensor of shape {list(shape)}, one value for each step."
        )

    def record(self, steps: Columns) -> tuple[int, int]:
        """Do what `extend` does, on marked [env, time, ...] columns."""
        num_envs, length = extent(steps)
        if not length:
            return self.append({})
        steps = dict(steps)
        success, keys = steps.pop(SUCCESS), list(steps)
        ends = steps[DONE].reshape(num_envs, length)
        if STEPS in steps:  # an n-step row is also done when a later step of its window is
            ends = ends & (steps[STEPS].reshape(num_envs, length, -1) == 1).all(-1)
        steps[ENDS_EPISODE] = ends
        steps = join(self._held or self._no_history(steps), steps, restart="cut()")
        self._held = {key: value[:, length:] for key, value in steps.items()}

        ends = steps[ENDS_EPISODE].long()
        episode = (ends.cumsum(1) - ends).unfold(1, self.window, 1)  # [env, time, window]
        wanted = success[..., None] & (episode == episode[..., -1:])
        time, env, offset = wanted.transpose(0, 1).nonzero().unbind(1)
        if not len(time):
            return self.append({})
        return self.append({key: steps[key][env, time + offset] for key in keys})

    def cut(self, num_envs: int = 0) -> None:
        """Clear the windows. Call it when the envs were reset without a done flag."""
        self._held = {}

    def empty(self, empty_write_count: bool = True) -> None:
        super().empty(empty_write_count)
        self.cut()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"window": self.window, "held": nest(cloned(self._held))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["window"] != self.window:
            raise InputError(
                f"The saved success buffer has window {state_dict['window']}, but this one has "
                f"{self.window}. Build it with the saved window."
            )
        super().load_state_dict(state_dict)
        self._held = cloned(unnest(state_dict["held"]))

    def _no_history(self, steps: Columns) -> Columns:
        """Return filler steps that each end an episode, so that no window takes them."""
        return {
            key: value.new_ones(len(value), self.window - 1, *value.shape[2:])
            for key, value in steps.items()
        }
