"""A Gymnasium vector environment, in any autoreset mode.

In SAME_STEP mode the final observations come from the step's info. In the other two modes an ended
row is reset through `options={"reset_mask": ...}`, so NEXT_STEP never takes its false extra step.
An env that declares no mode is taken for SAME_STEP, the only one in which a mistake shows.
"""

from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from modularl_td3.columns import Key
from modularl_td3.envs.casts import checked_leaf, checked_signal
from modularl_td3.envs.gym.adapter import GymnasiumAdapter, cannot_draw, returned
from modularl_td3.envs.gym.masked_resets import allow_masked_resets, other_rows_kept
from modularl_td3.envs.gym.members import CheckedMember, overwritten, try_member
from modularl_td3.envs.gym.single import GymnasiumEnvs
from modularl_td3.envs.info import FINAL_KEYS, columns_of, success_in
from modularl_td3.errors import InputError
from modularl_td3.leaves import leaves

Arrays = dict[Key, np.ndarray]


def adapt_vector_env(env: VectorEnv, device: torch.device | str = "cpu") -> GymnasiumAdapter:
    env = allow_masked_resets(env)
    if type(env) is SyncVectorEnv:  # only a loop: stepping its members is quicker, and savable
        return GymnasiumEnvs(env.envs, device)
    return GymnasiumVectorEnv(env, device)


class GymnasiumVectorEnv(GymnasiumAdapter):
    def __init__(self, env: VectorEnv, device: torch.device | str = "cpu") -> None:
        super().__init__(
            num_envs=env.num_envs,
            observation_space=env.single_observation_space,
            action_space=env.single_action_space,
            device=device,
        )
        self.vector_env = env
        inner = env.unwrapped
        # The attribute comes first: vector envs of one task may share their metadata dict.
        mode = getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._declares_mode = mode is not None
        self._same_step = mode is None or AutoresetMode(mode) == AutoresetMode.SAME_STEP
        self._obeys_masks = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        self._may_reset_unasked = env is inner and not self._obeys_masks  # whatever it declares
        if isinstance(inner, SyncVectorEnv):
            inner.envs = [CheckedMember(one, copies=self._same_step) for one in inner.envs]
        elif isinstance(inner, AsyncVectorEnv):
            self._check_workers(inner, mode)
        # The first observations that SAME_STEP gave early, and the rows that have one.
        self._early = {key: array.copy() for key, array in self.observations.items()}
        self._restarted = np.zeros(self.num_envs, np.bool_)
        self._pending_seed: int | None = None
        self.is_closed = False

    def step_arrays(self, actions: np.ndarray) -> bool:
        observations, *signals, info = returned(self.vector_env.step(self._in_space(actions)), 5)
        self.rewards[:], self.terminations[:], self.truncations[:] = (
            checked_signal(name, value, self.num_envs)
            for name, value in zip(("reward", "terminated", "truncated"), signals, strict=True)
        )
        ended = self.terminations | self.truncations
        fresh, rows = self._read(observations), ended.nonzero()[0].tolist()
        self._restarted[:] = ended if self._same_step else False
        if self._same_step and rows:
            _copy_rows(self._early, fresh, rows)
            _copy_rows(self.observations, fresh, ~ended)
            for row in rows:
                self._put_final(row, _final_observation(info, row), observations)
        else:
            _copy_rows(self.observations, fresh)
            for row in rows if self._may_reset_unasked else ():
                if (final := _final_observation(info, row)) is not None:
                    self._write(row, final)
        columns = columns_of(info, ended) if info else {}
        self.info_means.add_columns(columns)
        self._successes[:] = success_in(columns)
        return bool(ended.any())

    def reset_arrays(self, rows: np.ndarray) -> None:
        # A new seed must reach every row, so it waits for a reset of them all.
        if not (self._pending_seed is not None and rows.all()):
            ready = rows & self._restarted
            _copy_rows(self.observations, self._early, ready)
            self._restarted &= ~ready
            rows = rows & ~ready
        if rows.all():
            observations, _ = returned(self.vector_env.reset(seed=self._pending_seed), 2)
            self._pending_seed = None
            self._restarted.fill(False)
            _copy_rows(self.observations, self._read(observations))
        elif rows.any():
            self._reset_some(rows)

    def enable_frames(self) -> None:
        if self.vector_env.render_mode != "rgb_array":
            raise cannot_draw(self.vector_env)

    def close(self, *, raise_if_closed: bool = True) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.vector_env.close()

    def _check_workers(self, inner: AsyncVectorEnv, mode: Any) -> None:
        if not inner.shared_memory and AutoresetMode(mode) == AutoresetMode.NEXT_STEP:
            raise InputError(
                "an AsyncVectorEnv without shared memory resets once more after it was reset, "
                "which would put a false step into each episode. Give it "
                "autoreset_mode=AutoresetMode.DISABLED, or shared_memory=True."
            )
        kinds = {np.dtype(leaf.space.dtype).kind for leaf in leaves(inner.single_observation_space)}
        # Workers cast to these types, and their resets may overwrite a final observation.
        if kinds != {"f"} or self._same_step:
            try_member(inner, resets_in_step=self._same_step)

    def _read(self, observations: Any) -> Arrays:
        return {
            leaf.key: checked_leaf(leaf, observations, (self.num_envs,)) for leaf in self._leaves
        }

    def _put_final(self, row: int, final: Any, observations: Any) -> None:
        if final is None:
            raise self._no_final()
        for leaf in self._leaves:
            latest, first = self.observations[leaf.key][row], self._early[leaf.key][row]
            was_there = np.array_equal(latest, first)
            latest[...] = checked_leaf(leaf, final)
            is_shared = np.shares_memory(leaf.pick(final), leaf.pick(observations))
            # An episode may well end where the next begins.
            if is_shared and np.array_equal(latest, first) and not was_there:
                raise overwritten(leaf.key)

    def _no_final(self) -> InputError:
        fault = "resets within the step" if self._declares_mode else "declares no autoreset mode"
        return InputError(
            f"{type(self.vector_env.unwrapped).__name__} {fault} and reports no final observation, "
            "so an episode's last step could lead into the next. Return it as info['final_obs']. "
            "If the step does not reset, set metadata['autoreset_mode'] to AutoresetMode.NEXT_STEP "
            "or DISABLED."
        )

    def _reset_some(self, rows: np.ndarray) -> None:
        with other_rows_kept(self.vector_env, rows):
            observations, _ = returned(
                self.vector_env.reset(options={"reset_mask": rows.copy()}), 2
            )
        if len(self._leaves[0].pick(observations)) == rows.sum():  # as EnvPool gives only those
            for leaf in self._leaves:
                self.observations[leaf.key][rows] = checked_leaf(leaf, observations, (rows.sum(),))
            return
        fresh = self._read(observations)
        _copy_rows(self.observations, fresh, rows)
        others = ~rows & ~self._restarted
        if not self._obeys_masks and not all(
            np.array_equal(array[others], fresh[key][others].astype(array.dtype), equal_nan=True)
            for key, array in self.observations.items()
        ):
            raise InputError(
                f"{self.vector_env} changed every row when asked to reset only some, so episodes "
                "that end at different times cannot be told apart. Let its reset obey "
                "options['reset_mask'], use AutoresetMode.SAME_STEP, or return a single env."
            )

    def _render(self) -> Any:
        pictures: Any = self.vector_env.render()
        return pictures[0]

    def _set_seed(self, seed: int | None) -> None:
        self._pending_seed = seed


def _copy_rows(targets: Arrays, sources: Arrays, rows: Any = ...) -> None:
    for key, array in targets.items():
        array[rows] = sources[key][rows]


def _final_observation(info: Any, row: int) -> Any:
    if isinstance(info, list):  # behind DictInfoToList
        finals = (info[row].get(key) for key in FINAL_KEYS)
    else:
        finals = (_row_of((info or {}).get(key), row) for key in FINAL_KEYS)
    return next((final for final in finals if final is not None), None)


def _row_of(finals: Any, row: int) -> Any:
    """Gymnasium keeps an object for each row. Others batch them as they do observations."""
    if isinstance(finals, dict):
        return {name: _row_of(part, row) for name, part in finals.items()}
    return None if finals is None else finals[row]
