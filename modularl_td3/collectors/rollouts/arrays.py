"""The rollout of Gymnasium's environments on the CPU."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modularl_td3.capture import Captured
from modularl_td3.collectors.acting import Policy, under_next
from modularl_td3.collectors.rollouts.base import (
    NEVER_SET,
    NEXT_DONE,
    BatchedRollout,
    number_new_episodes,
)
from modularl_td3.columns import TRAJ_IDS, Columns
from modularl_td3.envs.gym.single import GymnasiumEnvs
from modularl_td3.errors import ENV_FIX, LEARNING_FIX, NotFinite

REHEARSALS = 5  # calls in which a policy makes its state, is captured and is audited


class ArrayRollout(BatchedRollout):
    """All but the policy is NumPy, whose calls cost far less."""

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
        call, env_generators, controller = self._captured, self.env_generators, self.controller
        for step in range(steps):
            entries = call()  # also under a controller, as it keeps its history and its count
            if controller is not None and math.isfinite(action.sum()):
                action[...] = env.controlled(controller)
            for track, live in before:
                track[step] = live
            if not math.isfinite(action.sum()):
                raise self._not_finite(step)
            with env_generators:
                ended = step_env(action)
            for track, live in after:
                track[step] = live
            written.append(entries)
            is_init.fill(False)
            if ended:
                is_init[:, 0] = env.terminations | env.truncations
                number_new_episodes(self.traj_ids, self.inputs["is_init"])
                with env_generators:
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


def _tracks(live: dict[Any, np.ndarray], steps: int, arrays: dict) -> list[tuple[np.ndarray, ...]]:
    """Add an [env, time] array for each live one; pair a time-first view of it with its source."""
    for key, array in live.items():
        arrays[key] = np.empty((len(array), steps, *array.shape[1:]), array.dtype)
    return [(arrays[key].swapaxes(0, 1), array) for key, array in live.items()]
