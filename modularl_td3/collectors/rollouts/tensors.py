"""Rollouts whose steps stay on the environment's device."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from modularl_td3 import devices
from modularl_td3.capture import Captured
from modularl_td3.collectors.acting import Policy, under_next
from modularl_td3.collectors.rollouts.base import (
    NEVER_SET,
    NEXT_DONE,
    BatchedRollout,
    number_new_episodes,
)
from modularl_td3.collectors.rollouts.tape import Tape
from modularl_td3.columns import TRAJ_IDS, Columns, flat
from modularl_td3.envs.base import Outcome, step_entries
from modularl_td3.envs.staged import StagedEnv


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
        with self.env_generators:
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
        self._after_step = Captured(self._end_step, name="reward", enabled=compile)
        self._after_restart = Captured(self._end_restart, name="reset", enabled=compile)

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

    def _end_step(self) -> None:
        self._done.copy_(self._record(self._action, self.env.end_step()))
        self.env.begin_restart(self._done)

    def _end_restart(self) -> None:
        self._set_inputs(self.env.end_restart(self._done) | {"is_init": self._done})
