"""The ways in which `DeviceCollector` steps an environment, each as cheap as that env allows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from modularl_td3 import devices
from modularl_td3.capture import Captured
from modularl_td3.collectors.acting import Acting, Policy, is_carried, under_next
from modularl_td3.collectors.tape import Tape
from modularl_td3.columns import TRAJ_IDS, Columns, flat
from modularl_td3.envs.base import DONE_KEYS, BatchedEnv, Outcome, step_entries
from modularl_td3.envs.gym.adapter import GymnasiumAdapter
from modularl_td3.envs.gym.pitfalls import is_simulation
from modularl_td3.envs.gym.single import GymnasiumEnvs
from modularl_td3.envs.staged import StagedEnv
from modularl_td3.errors import ENV_FIX, LEARNING_FIX, InputError, NotFinite
from modularl_td3.generators import OwnGenerators
from modularl_td3.internals.torchrl import unchecked_tensordict

NEVER_SET = (*DONE_KEYS, ("next", "is_init"))  # flags that TorchRL's layout has all the same
NEXT_DONE = ("next", "done")
REHEARSALS = 5  # calls in which a policy makes its state, is captured and is audited


def make_rollout(
    env: EnvBase, policy: Policy, traj_ids: Tensor, *, usual_steps: int, compile: bool
) -> Any:
    if not isinstance(env, BatchedEnv):
        return TorchRLRollout(env, policy, traj_ids, compile)
    if isinstance(env, GymnasiumAdapter) and env.device.type == "cpu":
        return ArrayRollout(env, policy, traj_ids, compile)
    if isinstance(env, StagedEnv) and devices.is_accelerator(env.device):
        return StagedRollout(env, policy, traj_ids, compile, usual_steps)
    return TapeRollout(env, policy, traj_ids, compile, usual_steps)


def number_new_episodes(traj_ids: Tensor, ended: Tensor) -> None:
    """Give the rows that ended the next free ids, in place."""
    ended = ended.reshape(len(traj_ids), -1).any(dim=-1)
    traj_ids.copy_(torch.where(ended, traj_ids.max() + ended.cumsum(0), traj_ids))


class BatchedRollout(ABC):
    """Drives a `BatchedEnv` with bare tensors, and builds one TensorDict at the end."""

    inputs: Columns  # the observations and is_init that the policy sees next; changed in place
    _captured: Captured  # returns what the policy wrote
    failure: Exception | None = None  # that cut the latest batch short

    def __init__(self, env: BatchedEnv, policy: Policy, traj_ids: Tensor) -> None:
        self.env, self.traj_ids = env, traj_ids
        self._acting = Acting(policy, env.batch_size)
        self.envs_turn = OwnGenerators(env.device, enabled=not is_simulation(env))
        self._action_spec = env.full_action_spec["action"]

    def reset(self, mask: Tensor) -> None:
        mask = mask.reshape(-1, 1)
        self._set_inputs(self.env.restart(mask) | {"is_init": mask | self.inputs["is_init"]})

    def run(self, steps: int) -> TensorDict:
        with self._captured.repeating(undisturbed=self.env.traceable):
            entries, written = self._run(steps)
        for key in written[-1] if written else ():
            entries[key] = torch.stack([row[key] for row in written], dim=1)
        shape = torch.Size((self.env.num_envs, len(written)))
        return assemble(entries, shape, self.traj_ids.device)

    def save(self) -> dict[str, Any]:
        return TensorDict(self.inputs | self._acting.carried).clone().to_dict()

    def load(self, saved: dict[str, Any]) -> None:
        entries = flat(TensorDict(saved).to(self.env.device).clone())
        self._set_inputs(entries)
        hidden = self._acting.hidden_keys
        self._acting.carried = {k: t for k, t in entries.items() if is_carried(k) or k in hidden}

    @abstractmethod
    def _run(self, steps: int) -> tuple[Columns, list[Columns]]:
        """Return the usual entries as [env, time], and what else the policy wrote at each step."""

    def _decide(self) -> Columns:
        written = self._acting(self.inputs)
        action, spec = written.get("action"), self._action_spec
        if action is None or (action.shape, action.dtype) != (spec.shape, spec.dtype):
            found = {key: (list(value.shape), value.dtype) for key, value in written.items()}
            raise InputError(
                f"the policy must write an 'action' of shape {list(spec.shape)} and dtype "
                f"{spec.dtype}, but wrote {found}."
            )
        return written

    def _set_inputs(self, entries: Columns) -> None:
        for key, tensor in self.inputs.items():
            tensor.copy_(entries[key])


class TapeRollout(BatchedRollout):
    """Each step writes its own row into a tape on the device, so that a call returns nothing.

    On a traceable env the whole step is captured, and on any other the policy alone.
    """

    def __init__(
        self, env: Any, policy: Policy, traj_ids: Tensor, compile: bool, usual_steps: int
    ) -> None:
        super().__init__(env, policy, traj_ids)
        self.inputs = flat(env.full_observation_spec.zero())
        step, name = (self._whole_step, "rollout") if env.traceable else (self._decide, "policy")
        self._captured = Captured(step, name=name, enabled=compile)

        row = flat(env.fake_tensordict()) | {TRAJ_IDS: traj_ids}
        # An accelerator gets them with the copy of the other flags. The CPU makes them quicker.
        self._derived = () if devices.is_accelerator(env.device) else (*NEVER_SET, NEXT_DONE)
        self._tape = Tape({k: v for k, v in row.items() if k not in self._derived}, usual_steps)

    def _run(self, steps: int) -> tuple[Columns, list[Columns]]:
        call = self._captured if self.env.traceable else self._step_apart
        entries, written = self._tape.new_batch(steps), []
        for start in range(0, steps, self._tape.length):
            count = min(self._tape.length, steps - start)
            self._tape.rewind()
            written += [call() for _ in range(count)]
            self._tape.read(entries, start, count)
        if self._derived:
            entries[NEXT_DONE] = entries["next", "terminated"] | entries["next", "truncated"]
            for key in NEVER_SET:
                entries[key] = torch.zeros_like(entries["is_init"])
        return entries, written

    def _step_apart(self) -> Columns:
        written = self._captured()
        with self.envs_turn:
            return self._apply(written)

    def _whole_step(self) -> Columns:
        return self._apply(self._decide())

    def _apply(self, written: Columns) -> Columns:
        action = written.pop("action")
        done = self._record(action, self.env.advance(action.clone()))  # a task may change it
        self._set_inputs(self.env.restart(done) | {"is_init": done})
        return written

    def _record(self, action: Tensor, outcome: Outcome) -> Tensor:
        """Write a step's row, and return where it ended an episode."""
        after = step_entries(outcome)
        row: Columns = {under_next(key): value for key, value in after.items()}
        self._tape.write(row | self.inputs | {"action": action, TRAJ_IDS: self.traj_ids})
        number_new_episodes(self.traj_ids, after["done"])
        return after["done"]


class StagedRollout(TapeRollout):
    """Three graphs of ours take turns with the simulator's two, and hand on through fixed memory.

    The CPU does without: its physics takes far longer than all the rest.
    """

    env: StagedEnv

    def __init__(
        self, env: Any, policy: Policy, traj_ids: Tensor, compile: bool, usual_steps: int
    ) -> None:
        super().__init__(env, policy, traj_ids, compile, usual_steps)
        self._action = self._action_spec.zero()
        self._done = torch.zeros_like(self.inputs["is_init"])
        self._captured = Captured(self._act, name="policy", enabled=compile)
        self._after_step = Captured(self._judge, name="reward", enabled=compile)
        self._after_restart = Captured(self._look, name="reset", enabled=compile)

    def run(self, steps: int) -> TensorDict:
        with self._after_step.repeating(), self._after_restart.repeating():
            return super().run(steps)

    def _apply(self, written: Columns) -> Columns:
        self.env.run_step()
        self._after_step()
        self.env.run_restart()
        self._after_restart()
        return written

    def _act(self) -> Columns:
        written = self._decide()
        self.env.begin_step(self._action.copy_(written.pop("action")).clone())
        return written

    def _judge(self) -> None:
        self._done.copy_(self._record(self._action, self.env.end_step()))
        self.env.begin_restart(self._done)

    def _look(self) -> None:
        self._set_inputs(self.env.end_restart(self._done) | {"is_init": self._done})


class ArrayRollout(BatchedRollout):
    """For Gymnasium on the CPU. All but the policy is NumPy, whose calls cost far less."""

    env: Any  # a GymnasiumAdapter
    controller: Callable[[Any], Any] | None = None  # acts in the policy's place
    checks_readings = False  # at once, so that the steps before a bad one can be kept

    def __init__(self, env: Any, policy: Policy, traj_ids: Tensor, compile: bool) -> None:
        super().__init__(env, policy, traj_ids)
        self._is_init = np.zeros((env.num_envs, 1), np.bool_)
        inputs = env.observations | {"is_init": self._is_init}
        self.inputs = {key: torch.from_numpy(array) for key, array in inputs.items()}
        self._captured = Captured(self._choose, name="policy", enabled=compile)
        self._chosen = self._action_spec.zero()
        self._action = self._chosen.numpy()
        self._before = inputs | {"action": self._action, TRAJ_IDS: traj_ids.numpy()}
        self._after: dict[Any, np.ndarray] = {
            under_next(key): array for key, array in env.observations.items()
        } | {
            ("next", "reward"): env.rewards[:, None],
            ("next", "terminated"): env.terminations[:, None],
            ("next", "truncated"): env.truncations[:, None],
        }
        if isinstance(env, GymnasiumEnvs) and env.applied_key is not None:
            self._after["action"] = env.applied
            del self._before["action"]

    def rehearse(self) -> None:
        """Compile the policy's step now, and never check it again. This changes its state."""
        for _ in range(REHEARSALS):
            self._captured()
        self._captured.pin()

    def _run(self, steps: int) -> tuple[Columns, list[Columns]]:
        arrays: dict[Any, np.ndarray] = {}
        written: list[Columns] = []
        try:
            self._step(steps, arrays, written)
        except Exception as error:  # a plant's steps so far are worth keeping
            self.failure = error
        if self.checks_readings and written:
            self._stop_at_a_bad_reading(arrays, written)
        if self.failure is not None:
            arrays = {key: array[:, : len(written)] for key, array in arrays.items()}
        arrays[NEXT_DONE] = done = arrays["next", "terminated"] | arrays["next", "truncated"]
        arrays |= {key: np.zeros(done.shape, np.bool_) for key in NEVER_SET}
        return {key: torch.from_numpy(array) for key, array in arrays.items()}, written

    def _step(self, steps: int, arrays: dict[Any, np.ndarray], written: list[Columns]) -> None:
        env, step_env, action, is_init = self.env, self.env.step_arrays, self._action, self._is_init
        before, after = (_tracks(live, steps, arrays) for live in (self._before, self._after))
        call, envs_turn, controller = self._captured, self.envs_turn, self.controller
        for step in range(steps):
            entries = call()  # also under a controller, as it keeps its history and its count
            if controller is not None and math.isfinite(action.sum()):
                action[...] = env.controlled(controller)
            for track, live in before:
                track[step] = live
            if not math.isfinite(action.sum()):
                raise self._not_finite(step)
            with envs_turn:
                ended = step_env(action)
            for track, live in after:
                track[step] = live
            written.append(entries)
            is_init.fill(False)
            if ended:
                is_init[:, 0] = env.terminations | env.truncations
                number_new_episodes(self.traj_ids, self.inputs["is_init"])
                with envs_turn:
                    env.reset_arrays(is_init[:, 0])

    def _stop_at_a_bad_reading(self, arrays: dict[Any, np.ndarray], written: list[Columns]) -> None:
        names = {under_next(key): repr(key) for key in self.env.observations}
        for key, name in (names | {("next", "reward"): "reward"}).items():
            values = arrays[key][:, : len(written)]
            if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
                del written[np.nonzero(~is_finite)[1].min() :]
                self.failure = NotFinite(f"the environment's {name} is NaN or infinite. {ENV_FIX}.")
                self.failure.steps = len(written) + 1

    def _not_finite(self, step: int) -> NotFinite:
        faulty = [
            key for key, array in self.env.observations.items() if not np.isfinite(array).all()
        ]
        cause = f"the environment's {faulty[0]!r}" if faulty else "the policy's action"
        error = NotFinite(f"{cause} is NaN or infinite. {ENV_FIX if faulty else LEARNING_FIX}.")
        error.steps = step + (not faulty or bool(self._is_init.all()))
        return error

    def _choose(self) -> Columns:
        written = self._decide()
        self._chosen.copy_(written.pop("action"))  # a result would be a new tensor at every step
        return written


class TorchRLRollout:
    """Drives any other TorchRL env through `step_and_maybe_reset`. Only the policy is captured."""

    failure = None

    def __init__(self, env: EnvBase, policy: Policy, traj_ids: Tensor, compile: bool) -> None:
        self.env, self.traj_ids = env, traj_ids
        self._known = [*env.observation_keys, *env.state_keys, *env.done_keys]
        self._act = Captured(Acting(policy, env.batch_size), name="policy", enabled=compile)
        self.envs_turn = OwnGenerators(traj_ids.device, enabled=True)
        self._current: Any = None

    def reset(self, mask: Tensor) -> None:
        if self._current is None or mask.all():
            self._current = self.env.reset()
            return
        shape = self.env.full_done_spec["done"].shape
        self._current["_reset"] = mask.reshape(shape)
        self._current = self.env.reset(self._current, select_reset_only=True)

    def run(self, steps: int) -> TensorDictBase:
        rows = []
        for _ in range(steps):
            current = self._current.clone()  # the env may have handed out its own state
            entries = flat(current)
            current.update(self._act({key: entries[key] for key in self._known if key in entries}))
            with self.envs_turn:
                row, self._current = self.env.step_and_maybe_reset(current)
            rows.append(row.copy().set(TRAJ_IDS, self.traj_ids.reshape(row.shape)).clone())
            number_new_episodes(self.traj_ids, row["next", "done"])
        batch: TensorDictBase = torch.stack(rows, dim=len(self.env.batch_size))
        for flags in (batch, batch["next"]):
            if "truncated" not in flags:  # as in TorchRL's default done spec
                flags["truncated"] = flags["done"] & ~flags["terminated"]
        return batch.refine_names(..., "time")


def _tracks(live: dict[Any, np.ndarray], steps: int, arrays: dict) -> list[tuple[np.ndarray, ...]]:
    """Add an [env, time] array for each live one; pair a time-first view of it with its source."""
    for key, array in live.items():
        arrays[key] = np.empty((len(array), steps, *array.shape[1:]), array.dtype)
    return [(arrays[key].swapaxes(0, 1), array) for key, array in live.items()]


def assemble(entries: Columns, shape: torch.Size, device: torch.device) -> TensorDict:
    """Build the batch without TensorDict's checks, which would cost as much as ten steps."""
    leaves: dict[str, Any] = {}
    branches: dict[str, Columns] = {}
    for key, value in entries.items():
        if isinstance(key, str):
            leaves[key] = value
        else:
            branches.setdefault(key[0], {})[key[1] if len(key) == 2 else key[1:]] = value
    leaves |= {name: assemble(branch, shape, device) for name, branch in branches.items()}
    return unchecked_tensordict(leaves, shape, device, [None, "time"])
