"""Hindsight experience replay (Andrychowicz et al., 2017, arXiv 1707.01495)."""

from typing import Any, Protocol

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from modularl_td3 import checks
from modularl_td3.columns import STEPS, Columns, Key
from modularl_td3.errors import InputError
from modularl_td3.replay.episodes import Episodes, OpenEpisodes
from modularl_td3.replay.goals import GoalFunction, OnGoals, leaving_their_envs_alone
from modularl_td3.replay.nstep import NStep
from modularl_td3.replay.steps import (
    DONE,
    REWARD,
    TERMINATED,
    TRUNCATED,
    columns_of,
    entry,
    time_major,
)
from modularl_td3.replay.streams import Streams, concatenated, with_cuts

GOAL, NEXT_GOAL, ACHIEVED = "desired_goal", ("next", "desired_goal"), ("next", "achieved_goal")
WINDOWS = ("history", "critic_history")
LONGEST_EPISODE = 1000
NUDGE = 1e-5  # of a goal's numbers; rounding them to float32 may take it across a threshold


class Window(Protocol):
    def columns(self, key: str) -> dict[str, slice]: ...


class Hindsight:
    """Turns consecutive [env, time] batches into copies of their steps with other goals.

    When an episode ends, each of its steps is copied `goals` times. A copy's "desired_goal" is the
    "achieved_goal" after that step or a later one, and its reward and flags are computed anew.
    A call returns those copies as a flat batch, often an empty one. Store the real steps too.

    Args:
        compute_reward, compute_terminated: functions of (achieved_goal, desired_goal, info), as in
            Gymnasium-Robotics. They get NumPy arrays, and an empty info.
        tensors: gives them [row, ...] tensors on the batch's device instead.
        n_steps, gamma, reward_keys: as for `NStep`, which the copies pass.
        window: the `HistoryWindow` that wrote the batch's "history", whose goals change too.
        longest: an episode that outlasts this many steps is relabelled in parts.

    >>> place, never = torch.tensor([[1.0], [2.0]]), torch.zeros(2, 1, dtype=torch.bool)
    >>> after = {"achieved_goal": place, "desired_goal": 9 + 0 * place, "reward": 0 * place}
    >>> after |= {"terminated": never, "done": place == 2}
    >>> episode = TensorDict(desired_goal=9 + 0 * place, next=after, batch_size=[2])
    >>> hindsight = Hindsight(lambda achieved, desired, info: 1.0 * (achieved == desired), goals=1)
    >>> last = hindsight(episode)[-1]
    >>> last["desired_goal"].item(), last["next", "reward"].item()
    (2.0, 1.0)
    """

    def __init__(
        self,
        compute_reward: GoalFunction,
        compute_terminated: GoalFunction | None = None,
        *,
        goals: int = 4,
        tensors: bool = False,
        n_steps: int = 1,
        gamma: float = 0.99,
        reward_keys: list[Key] | None = None,
        window: Window | None = None,
        longest: int = LONGEST_EPISODE,
    ) -> None:
        self.goals = checks.count("goals", goals, least=1)
        self.longest = checks.count("longest", longest, least=1)
        self._reward = OnGoals("compute_reward", compute_reward, tensors=tensors)
        self._terminated = None
        if compute_terminated is not None:
            self._terminated = OnGoals("compute_terminated", compute_terminated, tensors=tensors)
        self._nstep = NStep(n_steps, gamma, reward_keys=reward_keys)
        self._goal_columns = None if window is None else window.columns(GOAL)
        self._open = OpenEpisodes(longest)
        self._no_rows: Columns = {}
        self._streams = Streams()

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        """Take the next [env, time] batch, and return the copies of the episodes that it ends."""
        if STEPS in batch:
            raise InputError(
                "Hindsight needs one-step transitions. Call it before NStep, and give it n_steps."
            )
        for key in (GOAL, NEXT_GOAL, ACHIEVED, REWARD, DONE, TERMINATED):
            entry(batch, key)
        steps = columns_of(batch)
        self._no_rows = {key: value[0, :0] for key, value in steps.items()}
        given_up = self._streams.switch(self, steps)
        return self._as_batch(concatenated([*given_up, self.push(with_cuts(steps))], dim=0))

    def flush(self) -> TensorDictBase:
        """Relabel the unfinished episodes as if they were truncated now, and forget them."""
        return self._as_batch(concatenated(self._streams.drain(self), dim=0))

    def push(self, steps: Columns) -> Columns:
        """Do what a call does, on [env, time, ...] columns. Without copies, return no columns."""
        if steps[ACHIEVED].shape != steps[GOAL].shape:
            raise InputError(
                f"achieved_goal has shape {list(steps[ACHIEVED].shape[2:])}, but desired_goal "
                f"{list(steps[GOAL].shape[2:])}. Hindsight needs them alike."
            )
        if self._goal_columns is None and any(key in steps for key in WINDOWS):
            raise InputError(
                "The batch has a history, which holds the real goal too. "
                "Give Hindsight the HistoryWindow as window."
            )
        return self._relabel(self._open.push(steps))

    def drain(self) -> Columns:
        """Do what `flush` does, and return columns."""
        return self._relabel(self._open.drain())

    def state_dict(self) -> dict[str, Any]:
        return self.held() | self._streams.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.hold(state)
        self._streams.load_state_dict(state)

    def held(self) -> dict[str, Any]:
        return self._open.state_dict()

    def hold(self, state: dict[str, Any]) -> None:
        self._open.load_state_dict(state)

    def _relabel(self, episodes: Episodes) -> Columns:
        steps, last = episodes
        if not len(last):
            return {}
        with leaving_their_envs_alone(self._reward, self._terminated):
            self._require_the_real_rewards(steps)
            self._require_the_real_endings(steps)
            return self._copies(steps, last)

    def _copies(self, steps: Columns, last: Tensor) -> Columns:
        device, rows = steps[GOAL].device, torch.arange(len(last))
        steps[TERMINATED] = self._ends_whatever_the_goal(steps)
        steps[DONE] = (rows == last).to(device).reshape(steps[DONE].shape)

        row = rows.repeat_interleave(self.goals)
        later = row + torch.randint(2**62, row.shape) % (last[row] + 1 - row)
        goal = steps[ACHIEVED][later.to(device)].to(steps[GOAL].dtype)
        # Each copy brings the steps of its n-step return along, as an env of its own.
        ahead = (row[:, None] + torch.arange(self._nstep.n_steps)).minimum(last[row, None])
        copies = {key: value[ahead.flatten().to(device)] for key, value in steps.items()}
        self._set_goal(copies, goal.repeat_interleave(self._nstep.n_steps, dim=0))
        if self._nstep.n_steps == 1:
            return copies
        windows = {key: value.unflatten(0, ahead.shape) for key, value in copies.items()}
        return time_major(self._nstep.first_windows(windows))

    def _set_goal(self, copies: Columns, goal: Tensor) -> None:
        copies[GOAL], copies[NEXT_GOAL] = goal, goal.clone()
        for key, columns in (self._goal_columns or {}).items():
            for window in (copies[key], copies["next", key]):
                window[..., columns] = goal.reshape(len(goal), 1, -1) * window[..., -1:]

        reward = self._reward(copies[ACHIEVED], goal).reshape(copies[REWARD].shape)
        copies[REWARD] = reward.to(torch.promote_types(copies[REWARD].dtype, torch.float32))
        if self._terminated is not None:
            copies[TERMINATED] |= self._terminates(self._terminated, copies)
        terminated = copies[TERMINATED].reshape(copies[DONE].shape)
        if TRUNCATED in copies:
            copies[TRUNCATED] = (copies[DONE] & ~terminated).reshape(copies[TRUNCATED].shape)
        copies[DONE] |= terminated

    def _ends_whatever_the_goal(self, steps: Columns) -> Tensor:
        """A crash ends a copy too, but reaching the real goal does not."""
        terminated = steps[TERMINATED].bool()
        if self._terminated is None:
            return terminated
        return terminated & ~self._terminates(self._terminated, steps)

    @staticmethod
    def _terminates(function: OnGoals, steps: Columns) -> Tensor:
        return function(steps[ACHIEVED], steps[NEXT_GOAL]).bool().reshape(steps[TERMINATED].shape)

    def _require_the_real_rewards(self, steps: Columns) -> None:
        """Or copies and real steps would be at odds."""
        given, achieved, goal = steps[REWARD].flatten().float(), steps[ACHIEVED], steps[NEXT_GOAL]
        if len(wrong := _differing(self._reward, achieved, goal, given)):
            computed = self._reward(achieved[wrong], goal[wrong])
            raise InputError(
                f"A step's reward is {given[wrong[0]]:g}, but compute_reward gives "
                f"{computed[0].float():g} for its goals and an empty info, so relabelled steps "
                "would get wrong rewards. Put all that the reward depends on into achieved_goal. "
                "If a wrapper changes rewards or goals, give it a compute_reward that does too."
            )

    def _require_the_real_endings(self, steps: Columns) -> None:
        """Only where the episode went on, as a crash may end one whatever the goal."""
        went_on = ~steps[DONE].flatten().bool()
        if self._terminated is None or not went_on.any():
            return
        achieved, goal = steps[ACHIEVED][went_on], steps[NEXT_GOAL][went_on]
        if len(_differing(self._terminated, achieved, goal, goal.new_zeros(len(goal)).float())):
            raise InputError(
                "An episode went on after a step for whose goals compute_terminated is true, so "
                "relabelled steps would end too early. Make it agree with the environment's step."
            )

    def _as_batch(self, rows: Columns) -> TensorDictBase:
        if not rows and self._no_rows:
            lengths = {STEPS: self._no_rows[REWARD].long().reshape(0, 1)}
            rows = self._no_rows | (lengths if self._nstep.n_steps > 1 else {})
        return TensorDict(rows, batch_size=[len(rows.get(GOAL, ()))])


def _differing(function: OnGoals, achieved: Tensor, goal: Tensor, given: Tensor) -> Tensor:
    """Return the rows for which the function does not give `given`, even with nudged goals."""
    rows = torch.arange(len(given), device=given.device)
    for side in (0, -1, 1) if achieved.is_floating_point() else (0,):
        if len(rows):
            near, aim = achieved[rows], goal[rows]
            if side:
                near = near + side * NUDGE * (near - aim).sign() * (near.abs() + aim.abs())
            rows = rows[~function(near, aim).float().isclose(given[rows], rtol=1e-3, atol=1e-4)]
    return rows
