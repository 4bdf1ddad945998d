"""A simulator behind the batched protocol. Its tensors never leave their device."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import torch
from tensordict import TensorDictBase
from torch import Tensor

from modularl_td3.envs.base import BatchedEnv, Observation, Outcome
from modularl_td3.envs.casts import TensorCasts
from modularl_td3.envs.info import FINAL_KEYS, InfoMeans, columns_of, success_in
from modularl_td3.envs.simulators.contracts import attribute, read_contract, unwrapped
from modularl_td3.envs.simulators.spaces import (
    action_space_of,
    actor_groups,
    describe,
    has_tensors,
    space_of,
)
from modularl_td3.errors import InputError, RunError
from modularl_td3.leaves import leaves

_in_use: WeakValueDictionary[int, "SimulatorEnv"] = WeakValueDictionary()  # by the simulator's id


class InUse(InputError):
    """The environment has another user, and so must be left open."""


def adapt_simulator(candidate: Any, device: torch.device, **options: Any) -> "SimulatorEnv | None":
    """Return None for anything else. Only a reset tells a simulator from its NumPy wrapper."""
    if any(attribute(candidate, n) is None for n in ("num_envs", "device", "single_action_space")):
        return None
    if id(unwrapped(candidate)) in _in_use:
        raise InUse(
            "the env function returned a simulator that is still in use, whose episodes a second "
            "user would break. Build a new one per call, or set eval_envs to 0."
        )
    observation = _first(candidate.reset())
    is_simulator = has_tensors(observation)
    return SimulatorEnv(candidate, observation, device, **options) if is_simulator else None


class SimulatorEnv(BatchedEnv):
    """Where the simulator resets within the step, `advance` and `restart` never wait for the GPU.

    A terminated step whose final observation is not reported repeats the observation before it,
    which nothing bootstraps from. With `drop_time_outs` so does a time-out, or it has NaN.

    Attributes:
        actor_keys: The groups that an actor observes by default. None is all.
        marks_time_outs: False spares the NaN, for a caller that leaves those rows out itself.
    """

    info_means: InfoMeans

    def __init__(
        self,
        simulator: Any,
        observation: Any,
        device: torch.device,
        *,
        drop_time_outs: bool = False,
        action_limit: float | None = None,
    ) -> None:
        num_envs = int(attribute(simulator, "num_envs"))
        space = space_of(observation, num_envs)
        declared = attribute(simulator, "single_action_space")
        super().__init__(
            num_envs=num_envs,
            observation_space=space,
            action_space=action_space_of(declared, action_limit),
            device=device,
        )
        self.simulator, self.contract = simulator, read_contract(simulator)
        self.actor_keys = actor_groups(list(getattr(space, "spaces", ())))
        self.marks_time_outs = drop_time_outs
        self._home = torch.empty(0, device=attribute(simulator, "device")).device
        if self._home.type != "cpu" and self._home != device:
            raise InputError(
                f"device is '{device}', but the simulator runs on '{self._home}'. "
                f"Set device to '{self._home}'."
            )
        self._needs_finals = self.contract.resets_itself and not (
            drop_time_outs or self.contract.finite_horizon
        )
        if self._needs_finals and self.contract.reports_finals is False:
            raise InputError(self._no_finals())
        self._is_trusted = bool(self.contract.reports_finals)
        self._missed = torch.zeros((), dtype=torch.bool, device=device)

        self._casts = TensorCasts("the simulator")
        self._leaves = list(leaves(space))
        self._specs = {leaf.key: self.full_observation_spec[leaf.key] for leaf in self._leaves}
        self._current = self._read(observation)
        self._no_rows = torch.zeros(num_envs, 1, dtype=torch.bool, device=device)
        self._ended = self._no_rows  # in the last step, and not reset since
        self._restarted: Tensor | None = None  # the rows that the last step reset, until asked for
        self._pending_seed: int | None = None
        self.info_means = InfoMeans()
        self._successes: Any = torch.nan
        self.is_closed = False
        _in_use[id(unwrapped(simulator))] = self

    def advance(self, action: Tensor) -> Outcome:
        step = self.simulator.step(action.to(self._home, copy=True))
        if len(step) != 5:
            raise InputError(
                f"the simulator's step returns {len(step)} values, not (observation, reward, "
                "terminated, truncated, info). Pass it without a training library's wrapper."
            )
        reward = self._casts.to(torch.float32, "reward", self._column("reward", step[1]))
        terminated = self._casts.flag("terminated", self._column("terminated", step[2]))
        truncated = self._casts.flag("truncated", self._column("truncated", step[3]))
        if self.contract.finite_horizon:
            terminated, truncated = terminated | truncated, torch.zeros_like(truncated)
        elif self.contract.never_terminal:
            terminated, truncated = torch.zeros_like(terminated), terminated | truncated
        before = self._current
        after = self._current = self._read(step[0])
        ended = terminated | truncated
        columns = columns_of(step[4], ended[:, 0]) if step[4] else {}
        self.info_means.add_columns(columns)
        self._successes = success_in(columns)
        if self.contract.resets_itself:
            self._restarted = ended
            after = _where(ended, self._finals(step[4], ended) or before, after)
        else:
            self._ended = ended
        if self.marks_time_outs:
            blank = {key: torch.nan for key, value in after.items() if value.is_floating_point()}
            after = _where(truncated & ~terminated, after | blank, after)
        return Outcome(after, reward, terminated, truncated)

    def restart(self, mask: Tensor) -> Observation:
        """Straight after a step, `mask` is taken to be the rows that ended."""
        if self._restarted is None:
            self._reset_rows(mask, done_already=self._no_rows)
        self._restarted = None
        return {key: value.clone() for key, value in self._current.items()}

    def reported_successes(self) -> Tensor:
        return torch.as_tensor(self._successes).expand(self.num_envs).clone()

    def check_health(self) -> None:
        self._casts.check()
        if self._missed:
            raise RunError(self._no_finals())

    def close(self, *, raise_if_closed: bool = True) -> None:
        if not self.is_closed:
            self.is_closed = True
            del _in_use[id(unwrapped(self.simulator))]
            self.simulator.close()

    def _reset(self, tensordict: TensorDictBase | None = None, **options: Any) -> TensorDictBase:
        if self._restarted is not None and not options:  # TorchRL may ask for any rows
            mask = None if tensordict is None else tensordict.get("_reset", None)
            mask = ~self._no_rows if mask is None else mask.reshape(-1, 1).to(self.device)
            self._reset_rows(mask, done_already=self._restarted)
        return super()._reset(tensordict, **options)

    def _reset_rows(self, mask: Tensor, *, done_already: Tensor) -> None:
        rows = mask & ~done_already
        count = int(rows.sum())
        if count == self.num_envs or (self._pending_seed is not None and mask.all()):
            self._reset_all()
        elif count and self.contract.choose_rows:
            arguments = self.contract.choose_rows(rows[:, 0].to(self._home))
            self._take_rows(rows, self._reset_with(rows, arguments))
        elif count and mask.all():
            self._reset_all()
        elif count:
            raise InputError("the simulator cannot reset chosen rows. Reset all of them.")

    def _reset_all(self) -> None:
        seed = {} if self._pending_seed is None else {"seed": self._pending_seed}
        self._current, self._pending_seed = self._reset_with(~self._no_rows, seed), None

    def _reset_with(self, rows: Tensor, arguments: dict[str, Any]) -> Observation:
        """mjlab reports on the episodes that ended in the info of their reset, under "log"."""
        returned, ended = self.simulator.reset(**arguments), (rows & self._ended)[:, 0]
        info = returned[1] if isinstance(returned, tuple) and len(returned) == 2 else None
        if isinstance(info, Mapping) and info.get("log"):
            columns = columns_of({"log": info["log"], "_log": ended}, ended)
            self.info_means.add_columns(columns, of_a_step=False)
        self._ended = self._ended & ~rows
        return self._read(_first(returned))

    def _take_rows(self, rows: Tensor, fresh: Observation) -> None:
        """The others keep their observations, for which a reset may draw new noise."""
        self._current = _where(rows, fresh, self._current)
        if self.contract.may_ignore_rows and not all(
            value.allclose(fresh[key], 0, 0, equal_nan=True) for key, value in self._current.items()
        ):
            raise InputError(
                "the simulator changed every row when asked to reset only some. Let its reset "
                "obey options['reset_mask'], or use AutoresetMode.SAME_STEP."
            )

    def _finals(self, info: Mapping[str, Any], ended: Tensor) -> Observation | None:
        for key in FINAL_KEYS:
            if info.get(key) is not None:
                self._is_trusted = True
                return self._read(info[key], f"info[{key!r}]")
        if self._needs_finals and self._is_trusted:
            self._missed |= ended.any()
        elif self._needs_finals and ended.any():  # synchronises until the first episode ends
            raise InputError(self._no_finals())
        return None

    def _no_finals(self) -> str:
        return (
            "the simulator resets within the step and reports no final observation, so a step "
            f"that times out would lead into the next episode. {self.contract.how_to_report}. "
            "Or set drop_time_outs (--drop-time-outs), which leaves those steps out."
        )

    def _read(self, observation: Any, source: str = "observation") -> Observation:
        """Copy it: simulators write each step into the same tensors."""
        entries = {}
        for leaf in self._leaves:
            spec, shape = self._specs[leaf.key], (self.num_envs, *(leaf.space.shape or ()))
            try:
                value = leaf.pick(observation)
            except InputError:
                value = None
            if not (isinstance(value, Tensor) and value.shape == shape and _fits(value, spec)):
                raise InputError(
                    f"the simulator's {source} has {describe(value)} for {leaf.key!r}, but its "
                    f"first reset gave {spec.dtype} of shape {list(shape)}. Make the two agree."
                )
            value = value.detach().to(self.device, spec.dtype, copy=True)
            entries[leaf.key] = value.reshape(spec.shape)
        return entries

    def _column(self, name: str, value: Any) -> Tensor:
        if not (isinstance(value, Tensor) and value.numel() == self.num_envs):
            raise InputError(
                f"the simulator's {name} is {describe(value)}, but must be a tensor with one "
                f"value for each of its {self.num_envs} environments."
            )
        return value.detach().to(self.device, copy=True).reshape(-1, 1)

    def _set_seed(self, seed: int | None) -> None:
        self._pending_seed = None if seed is None else seed % 2**31  # Warp's seeds are int32


def _fits(value: Tensor, spec: Any) -> bool:
    return value.dtype == spec.dtype or (value.is_floating_point() and spec.dtype.is_floating_point)


def _where(rows: Tensor, chosen: Mapping[Any, Any], others: Observation) -> Observation:
    return {
        key: torch.where(rows.reshape(-1, *[1] * (value.ndim - 1)), chosen[key], value)
        for key, value in others.items()
    }


def _first(returned: Any) -> Any:
    return returned[0] if isinstance(returned, tuple) else returned
