"""Scoring a policy on fresh episodes."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical, TensorSpec
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from modularl_td3 import checks
from modularl_td3.collectors.acting import hidden_keys, restarted, under_next
from modularl_td3.devices import resolve_device
from modularl_td3.envs.base import BatchedEnv
from modularl_td3.envs.info import success_in
from modularl_td3.envs.make import (
    EnvSource,
    bind_env,
    is_tensor_env,
    make_evaluation_env,
)
from modularl_td3.errors import InputError, RunError
from modularl_td3.generators import generators_kept, seed_everything
from modularl_td3.modules.architecture import Architecture
from modularl_td3.policies.predicting import architecture_of
from modularl_td3.policies.video import recording

MOST_PARALLEL_EPISODES = 64
LONG_EPISODE, LONGEST_EPISODE = 10_000, 100_000

# Each step's rewards and done flags, and a way to ask whether the rows that ended succeeded.
Steps = Iterator[tuple[Tensor, Tensor, Callable[[], Any]]]


class EndlessEpisode(RunError):
    """An episode outlasted `LONGEST_EPISODE`."""


class Score(NamedTuple):
    returns: Tensor  # each episode's, undiscounted and on the CPU
    success_rate: float | None  # None if no episode's last info has "is_success" or "success"

    def metrics(self) -> dict[str, float]:
        rate = {} if self.success_rate is None else {"eval_success_rate": self.success_rate}
        return {"eval_return": self.returns.mean().item(), **rate}


def score(
    policy: nn.Module,
    env_source: EnvSource,
    *,
    episodes: int,
    device: torch.device | str,
    seed: int | None,
    video: str | Path | None = None,
    num_envs: int | None = None,
) -> Score:
    """A copy of the policy acts, so its state and the global random states stay as they were.

    Args:
        video: Records the first episode there.
        num_envs: The most environments to open at once. A `TensorEnv` is one, whatever its rows.
    """
    episodes = checks.count("episodes", episodes, least=1)
    device = resolve_device(device)
    env_source = bind_env(env_source, None)
    usual = math.ceil(episodes / math.ceil(episodes / MOST_PARALLEL_EPISODES))  # in equal rounds
    allowed = usual if num_envs is None else checks.count("num_envs", num_envs, least=1)
    is_limited = allowed < usual and not is_tensor_env(env_source)
    with generators_kept():  # a user's env may draw from them
        if seed is not None:
            seed_everything(checks.count("seed", seed, least=0) % 2**32)
        count = allowed if is_limited else usual
        env = make_evaluation_env(
            env_source, num_envs=count, device=device, seed=None, render=video is not None
        )
        try:
            return score_on(env, policy, episodes, seed, video, reseeds=is_limited)
        finally:
            env.close(raise_if_closed=False)


@torch.no_grad()
def score_on(
    env: EnvBase,
    policy: nn.Module,
    episodes: int,
    seed: int | None,
    video: str | Path | None = None,
    *,
    reseeds: bool = True,  # each round, as its rows would have been side by side
) -> Score:
    """Play on an open environment, and leave it in the middle of an episode."""
    if trained := architecture_of(policy):
        _check_actions(trained, env.action_spec[0].to("cpu"))
    policy, rounds = copy.deepcopy(policy).to(env.device).eval(), []
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        for played in range(0, episodes, env.batch_size[0]):
            if seed is not None and (reseeds or not played):
                env.set_seed(seed + played)
            with recording(env, None if played else video) as add_frame:
                rounds.append(_first_episodes(env, policy, episodes - played, add_frame))
    if isinstance(env, BatchedEnv):
        env.check_health()
    returns, successes = map(torch.cat, zip(*rounds, strict=True))
    # An env may mention success only where there is one.
    rate = successes.nan_to_num().bool().double().mean().item()
    return Score(returns.float(), None if successes.isnan().all() else rate)


def _check_actions(trained: Architecture, spec: TensorSpec) -> None:
    """The environment need not be the one that the policy was trained on."""
    count = int(spec.space.n) if isinstance(spec, Categorical) else 0
    ours, theirs = (
        f"{discrete} discrete actions" if discrete else f"actions of shape {list(shape)}"
        for discrete, shape in [(trained.num_actions, trained.action_shape), (count, spec.shape)]
    )
    if ours != theirs:
        raise InputError(
            f"The policy has {ours}, but this environment has {theirs}. Evaluate it on one like "
            "its own, or wrap this one in gymnasium.wrappers.TransformAction."
        )
    if isinstance(spec, Bounded):
        low, high = (bound.flatten().float() for bound in (spec.space.low, spec.space.high))
        own_low, own_high = torch.tensor([trained.action_low, trained.action_high])
        if ((own_low < low) | (own_high > high)).any():
            raise InputError(
                f"The policy acts from {own_low.tolist()} to {own_high.tolist()}, beyond this "
                f"environment's bounds, {low.tolist()} to {high.tolist()}. Wrap it in "
                "gymnasium.wrappers.RescaleAction, or in a TransformAction that clips."
            )


def _first_episodes(
    env: EnvBase, policy: nn.Module, wanted: int, add_frame: Callable[[], None]
) -> tuple[Tensor, Tensor]:
    """Return the return and the success, or NaN, of each row's first episode.

    Taking the first episodes to end would favour short ones.
    """
    rows = min(wanted, env.batch_size[0])
    returns = torch.zeros(rows, dtype=torch.float64)
    successes = torch.full_like(returns, torch.nan)
    running = torch.ones(rows, dtype=torch.bool)
    start = env.reset()
    add_frame()
    play = _play_batched if isinstance(env, BatchedEnv) else _play_torchrl
    steps = islice(play(env, policy, start), LONGEST_EPISODE)
    for step, (reward, done, succeeded) in enumerate(steps):
        if step == LONG_EPISODE:
            warnings.warn(
                f"An evaluation episode has passed {step:,} steps. Does it have a time limit?",
                stacklevel=1,
            )
        _require_finite("the environment's reward", reward)
        returns += reward.reshape(-1)[:rows].cpu() * running
        if running[0]:
            add_frame()
        if (ending := running & done.reshape(-1)[:rows].cpu()).any():
            reported = torch.as_tensor(succeeded()).reshape(-1)[:rows]
            successes = reported.to(successes).where(ending, successes)
            running &= ~ending
            if not running.any():
                return returns, successes
    raise EndlessEpisode(
        f"An evaluation episode has not ended after {LONGEST_EPISODE:,} steps. Give the "
        "environment a time limit, as with gymnasium.wrappers.TimeLimit, or set eval_every to 0."
    )


def _play_batched(env: BatchedEnv, policy: nn.Module, current: TensorDictBase) -> Steps:
    hidden = hidden_keys(policy)
    while True:
        observation, reward, terminated, truncated = env.advance(_act(policy, current))
        done = terminated | truncated
        yield reward, done, env.reported_successes
        if done.any():
            observation = env.restart(done)
        state = restarted({key: current[under_next(key)] for key in hidden}, done)
        current = TensorDict(observation | state | {"is_init": done}, batch_size=env.batch_size)


def _play_torchrl(env: EnvBase, policy: nn.Module, current: TensorDictBase) -> Steps:
    hidden = hidden_keys(policy)
    while True:
        _act(policy, current)
        state = {key: current[under_next(key)] for key in hidden}
        step, current = env.step_and_maybe_reset(current)
        current.update(restarted(state, current["is_init"]))
        after = step["next"]
        yield after[env.reward_key], after["done"], partial(success_in, after)


def _act(policy: nn.Module, current: TensorDictBase) -> Tensor:
    for key in policy.in_keys:  # type: ignore[union-attr]
        if (value := current.get(key, None)) is not None:
            _require_finite(f"the environment's {key!r}", value)
    action = policy(current)["action"]
    _require_finite("the policy's action", action)
    return action


def _require_finite(source: str, value: Tensor) -> None:
    if value.is_floating_point() and not value.isfinite().all():
        fault = "NaN" if value.isnan().any() else "infinite"
        raise RunError(f"In evaluation, {source} is {fault}. Check where it is computed.")
