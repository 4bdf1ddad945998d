"""Scoring a policy on fresh episodes."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.checkpoint import GlobalRNGState
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from modularl_td3 import checks
from modularl_td3.collectors.serving import seed_everything
from modularl_td3.envs.base import BatchedEnv
from modularl_td3.envs.make import EnvSource, make_evaluation_env, resolve_device
from modularl_td3.errors import RunError
from modularl_td3.policies.video import recording

MOST_PARALLEL_EPISODES = 64
LONG_EPISODE, LONGEST_EPISODE = 10_000, 100_000

Steps = Iterator[tuple[Tensor, Tensor]]  # each step's rewards and done flags


class EndlessEpisode(RunError):
    """An episode outlasted `LONGEST_EPISODE`."""


def evaluate(
    policy: nn.Module,
    env_source: EnvSource,
    *,
    episodes: int,
    device: torch.device | str,
    seed: int | None,
    video: str | Path | None = None,
) -> Tensor:
    """Return each episode's undiscounted return, on the CPU. `video` records the first episode.

    A copy of the policy acts, so its state and the global random states stay as they were.
    """
    episodes = checks.count("episodes", episodes, least=1)
    device = resolve_device(device)
    rounds = math.ceil(episodes / MOST_PARALLEL_EPISODES)
    with ExitStack() as stack:
        # A user's env may draw from the global generators.
        stack.callback(GlobalRNGState().load_state_dict, GlobalRNGState().state_dict())
        if seed is not None:
            seed_everything(checks.count("seed", seed, least=0) % 2**32)
        stack.enter_context(torch.no_grad())
        stack.enter_context(set_exploration_type(ExplorationType.DETERMINISTIC))
        env = make_evaluation_env(
            env_source,
            num_envs=math.ceil(episodes / rounds),
            device=device,
            seed=seed,
            render=video is not None,
        )
        stack.callback(env.close, raise_if_closed=False)
        policy = copy.deepcopy(policy).to(env.device).eval()
        returns = []
        for played in range(0, episodes, env.batch_size[0]):
            with recording(env, None if played else video) as add_frame:
                returns.append(_first_returns(env, policy, episodes - played, add_frame))
        if isinstance(env, BatchedEnv):
            env.check_health()
    return torch.cat(returns).float().cpu()


def _first_returns(
    env: EnvBase, policy: nn.Module, wanted: int, add_frame: Callable[[], None]
) -> Tensor:
    """Wait for each row's first episode: taking the first to end would favour short ones."""
    rows = min(wanted, env.batch_size[0])
    returns = torch.zeros(rows, dtype=torch.float64)
    running = torch.ones(rows, dtype=torch.bool)
    start = env.reset()
    add_frame()
    play = _play_batched if isinstance(env, BatchedEnv) else _play_torchrl
    for step, (reward, done) in enumerate(islice(play(env, policy, start), LONGEST_EPISODE)):
        if step == LONG_EPISODE:
            warnings.warn(
                f"An evaluation episode has passed {step:,} steps. Does it have a time limit?",
                stacklevel=1,
            )
        _require_finite("the environment's reward", reward)
        returns += reward.reshape(-1)[:rows].cpu() * running
        if running[0]:
            add_frame()
        running &= ~done.reshape(-1)[:rows].cpu()
        if not running.any():
            return returns
    raise EndlessEpisode(
        f"An evaluation episode has not ended after {LONGEST_EPISODE:,} steps. Give the "
        "environment a time limit, as with gymnasium.wrappers.TimeLimit, or set eval_every to 0."
    )


def _play_batched(env: BatchedEnv, policy: nn.Module, current: TensorDictBase) -> Steps:
    while True:
        observation, reward, terminated, truncated = env.advance(_act(policy, current))
        done = terminated | truncated
        yield reward, done
        if done.any():
            observation = env.restart(done)
        current = TensorDict(observation | {"is_init": done}, batch_size=env.batch_size)


def _play_torchrl(env: EnvBase, policy: nn.Module, current: TensorDictBase) -> Steps:
    while True:
        _act(policy, current)
        step, current = env.step_and_maybe_reset(current)
        yield step["next", env.reward_key], step["next", "done"]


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
