"""Converting what an environment returns to the type that it declares, or saying why not.

A real number may be rounded to a float type. Any other type must hold the value exactly.
"""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from modularl_td3.errors import InputError
from modularl_td3.leaves import Leaf

NUMBER_TYPES = (float, int, np.floating)
FLAG_TYPES = (bool, np.bool_)
FLAG_FIX = "Return True or False"


def checked_leaf(leaf: Leaf, observation: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
    """Return one array of a Gymnasium observation, or of a batch of them, in the leaf's shape."""
    space: Any = leaf.space
    value, shape = leaf.pick(observation), batch + space.shape
    if not (type(value) is np.ndarray and value.shape == shape and value.dtype == space.dtype):
        value = _checked_array(repr(leaf.key), value, shape, space.dtype)
    if space.shape:
        return value
    if not isinstance(space, Discrete):
        return value[..., None]
    one_hot = value[..., None] == space.start + np.arange(space.n)
    if not (is_inside := one_hot.any(-1)).all():
        raise InputError(
            f"the environment's {leaf.key!r} is {value[~is_inside][0]}, which is outside its "
            f"space, {space}. Make the two agree."
        )
    return one_hot


def _checked_array(name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    try:
        array = np.asarray(value)
        array = np.array(array.tolist()) if array.dtype == object else array
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"the environment's {name} is no array ({error}). Return one of shape {shape}."
        ) from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"the environment's {name} is {value!r:.60}. Return real numbers.")
    if array.shape != shape:
        raise InputError(
            f"the environment returned {name} with shape {array.shape}, but its "
            f"observation_space says {shape}. Make the two agree."
        )
    if dtype.kind != "f":
        with np.errstate(invalid="ignore"):
            changed = array.astype(dtype) != array
        if changed.any():
            raise InputError(
                f"the environment's {name} has the value {array[changed][0]}, which the {dtype} "
                "of its space cannot hold. Declare the space as float32, or convert the values."
            )
    return array


def checked_signal(name: str, value: Any, rows: int) -> np.ndarray:
    """Return rewards or flags as [rows]. A flag may be any whole number, or None."""
    is_flag = name != "reward"
    if isinstance(value, Tensor):
        value = value.numpy(force=True)
    array = np.asarray(False if is_flag and value is None else value)
    array = np.array(array.tolist()) if array.dtype == object else array
    is_real = array.dtype.kind in "biuf" and array.size == rows
    if not is_real or (is_flag and array.dtype.kind == "f" and not np.isin(array, (0, 1)).all()):
        fix = FLAG_FIX if is_flag else "Return one real number"
        raise InputError(
            f"the environment's {name} is {value!r:.60}. {fix} for each environment, in the order "
            "(observation, reward, terminated, truncated, info)."
        )
    return array.reshape(rows)


class TensorCasts:
    """A step that is captured, or not on the CPU, cannot read tensors, so `check` does so later."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._faults: dict[str, Tensor] = {}  # whether each message is due

    def to(self, dtype: torch.dtype, name: str, value: Tensor) -> Tensor:
        if value.is_complex() and not dtype.is_complex:
            raise InputError(f"{self._owner}'s {name} is complex. Return real numbers.")
        cast = value.to(dtype)
        if value.dtype not in (dtype, torch.bool) and not (
            dtype.is_floating_point or dtype.is_complex
        ):
            message = (
                f"{name} is declared as {dtype}, which cannot hold its {value.dtype} values. "
                "Make the two agree"
            )
            self.require(cast == value, message)
        return cast

    def flag(self, name: str, value: Tensor) -> Tensor:
        if value.is_floating_point():
            self.require((value == 0) | (value == 1), f"{name} is not 0 or 1. {FLAG_FIX}")
        return value.bool()

    def require(self, holds: Tensor, message: str) -> None:
        if message not in self._faults:
            self._faults[message] = holds.new_zeros(())
        self._faults[message].logical_or_(~holds.all())
        if holds.is_cpu and not torch.compiler.is_compiling():
            self.check()

    def check(self) -> None:
        for message, is_due in self._faults.items():
            if is_due:
                raise InputError(f"{self._owner}'s {message}.")
