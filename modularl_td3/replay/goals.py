"""Calling an env's `compute_reward` and `compute_terminated` on many goals."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modularl_td3.errors import InputError
from modularl_td3.internals.pytorch import times_changed
from modularl_td3.settings.fingerprints import fingerprint

GoalFunction = Callable[[Any, Any, dict], Any]


class OnGoals:
    """Calls a function once on a batch if it answers each row, and otherwise row by row.

    Gymnasium-Robotics has both kinds: a maze's `compute_terminated` takes a batch for one goal.
    """

    def __init__(self, name: str, function: GoalFunction, *, tensors: bool) -> None:
        if not callable(function):
            raise InputError(
                f"{name} is {function!r}, but must be a function of (achieved_goal, desired_goal, "
                f"info), such as env.unwrapped.{name}."
            )
        self.name, self.function, self.tensors = name, function, tensors

    def __call__(self, achieved: Tensor, desired: Tensor) -> Tensor:
        """[row, ...] -> [row]"""
        achieved, desired = achieved.clone(), desired.clone()  # the function may work in place
        if self.tensors:
            return self._of_tensors(achieved, desired)
        arrays = achieved.numpy(force=True), desired.numpy(force=True)
        return torch.tensor(self._of_arrays(*arrays), device=achieved.device)

    def _of_tensors(self, achieved: Tensor, desired: Tensor) -> Tensor:
        values = torch.as_tensor(self._call(achieved, desired), device=achieved.device)
        if values.ndim == 0 and values.dtype == torch.bool:  # as a TensorEnv may say "never"
            return values.expand(len(achieved))
        return self._one_each(values, len(achieved))

    def _of_arrays(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        count = len(achieved)
        # With few rows, an answer for each of a goal's numbers could pass for one for each row.
        if count > max(achieved.shape[1:], default=1):
            with suppress(Exception):  # a fault that is not the batch's comes up again below
                answer = self.function(achieved.copy(), desired.copy(), {})
                return self._one_each(np.asarray(answer), count)
        values = [self._call(*pair) for pair in zip(achieved, desired, strict=True)]
        return self._one_each(np.asarray(values), count)

    def _call(self, achieved: Any, desired: Any) -> Any:
        try:
            return self.function(achieved, desired, {})
        except KeyError as error:
            raise InputError(
                f"{self.name} needs {error}, but hindsight gives it an empty info. "
                "Put what it needs into achieved_goal and desired_goal."
            ) from error

    def _one_each(self, values: Any, count: int) -> Any:
        if tuple(values.shape) not in ((count,), (count, 1)) or values.dtype == object:
            raise InputError(
                f"{self.name} gave {values.dtype} of shape {list(values.shape)} for {count} goals. "
                "Return one number for each."
            )
        return values.reshape(count)


@contextmanager
def leaving_their_envs_alone(*functions: OnGoals | None) -> Iterator[None]:
    """Refuse methods that change the environment, which is in the middle of a real episode."""
    methods = [one.function for one in functions if one and inspect.ismethod(one.function)]
    owners = {id(one.__self__): one.__self__ for one in methods}.values()
    layers = [vars(x) for one in owners for x in (one, getattr(one, "unwrapped", one))]

    def state() -> list[dict[str, str]]:
        return [{k: _digest(value) for k, value in layer.items()} for layer in layers]

    before = state()
    yield
    for then, now in zip(before, state(), strict=True):
        if changed := [name for name in then if now.get(name) != then[name]]:
            raise InputError(
                f"Relabelling has changed the environment's {changed[0]!r}. Let compute_reward and "
                "compute_terminated only read their arguments, and move the goal in step."
            )


def _digest(value: Any) -> str:
    """Reading a large array or a GPU's tensor after each episode would cost too much."""
    if isinstance(value, Tensor):
        return f"{id(value)} {times_changed(value)}"
    is_large = getattr(value, "nbytes", 0) > 2**16 or (
        isinstance(value, list | dict) and len(value) > 100
    )
    return str(id(value)) if is_large else fingerprint(value, opaque=lambda one: b"%d" % id(one))
