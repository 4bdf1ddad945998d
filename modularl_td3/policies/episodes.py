"""What `predict` keeps from call to call: its arrays, its compiled step and a recurrent state."""

import itertools
import math
from typing import Any, Self

import numpy as np
import torch
from tensordict import NestedKey, TensorDict
from torch import Tensor

from modularl_td3.capture import Captured
from modularl_td3.collectors.acting import hidden_keys, restarted, under_next

REHEARSALS = 4  # calls in which a policy makes its state, is captured and is audited

Arrays = dict[NestedKey, np.ndarray]


class Episodes:
    """The step reads and writes fixed arrays, as making a tensor would cost as much as a layer."""

    def __init__(
        self, policy: Any, arrays: Arrays, batch: tuple[int, ...], *, compile: bool
    ) -> None:
        self.batch, self._policy, self._hidden = batch, policy, hidden_keys(policy)
        self.remembers = bool(self._hidden) or "is_init" in policy.in_keys
        self._arrays = {key: array.copy() for key, array in arrays.items()}
        self.starts = np.ones((math.prod(batch), 1), bool)
        self._state: dict[NestedKey, Tensor] = {}
        self.calls = 0
        self._share_inputs()
        self._action = self._decide().cpu().clone()  # an episode's first step can be taken again
        self._share_action()
        compile = compile and not batch and self._device().type == "cpu"
        self._step = Captured(self._act, name="policy", enabled=compile, audits=False)
        for _ in range(REHEARSALS * compile):
            self._step()

    def takes(self, observation: Any) -> bool:
        """Take one finite array of floats in the right shape, which needs no conversion."""
        if self._plain is None or type(observation) is not np.ndarray:
            return False
        target, flat = self._plain
        if observation.shape != target.shape or observation.dtype.kind != "f":
            return False
        target[...] = observation
        return math.isfinite(np.vdot(flat, flat))

    def take(self, arrays: Arrays) -> None:
        for key, array in arrays.items():
            self._arrays[key][...] = array

    def act(self) -> Any:
        self._step()
        self.calls += 1
        if self.remembers:
            self.starts.fill(False)
        return self._result.copy()[()]

    def continued_by(self, policy: Any) -> Self:
        other = type(self)(policy, self._arrays, self.batch, compile=False)
        other.starts[...] = self.starts
        for key, value in self._state.items():
            other._state[key].copy_(value)
        return other

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy's arrays and tensors must share their memory again."""
        vars(self).update(state)
        self._share_inputs()
        self._share_action()

    def _share_inputs(self) -> None:
        inputs = self._arrays | {"is_init": self.starts}
        self._inputs = {key: torch.from_numpy(array) for key, array in inputs.items()}
        key, first = next(iter(self._arrays.items()))
        is_plain = len(self._arrays) == 1 and isinstance(key, str) and first.dtype == np.float32
        self._plain = (first[0, ...], first.reshape(-1)) if is_plain and not self.batch else None

    def _share_action(self) -> None:
        self._result = self._action.numpy().reshape((*self.batch, *self._action.shape[1:]))

    def _device(self) -> torch.device:
        tensors = itertools.chain(self._policy.parameters(), self._policy.buffers())
        return next(tensors, self._inputs["is_init"]).device

    def _act(self) -> None:
        self._action.copy_(self._decide())

    @torch.no_grad()
    def _decide(self) -> Tensor:
        inputs = self._inputs | restarted(self._state, self._inputs["is_init"])
        inputs = {key: value.clone() for key, value in inputs.items()}  # an actor may change them
        step = self._policy(TensorDict(inputs, [len(self.starts)], device=self._device()))
        for key in self._hidden:
            if key in self._state:
                self._state[key].copy_(step[under_next(key)])
            else:
                self._state[key] = step[under_next(key)].cpu().clone()
        return step["action"]
