"""What `train` and `resume` return."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchrl.data import TensorDictReplayBuffer

from modularl_td3 import checks
from modularl_td3.envs.make import EnvSource, bind_env
from modularl_td3.errors import InputError
from modularl_td3.policies.loading import evaluation_policy
from modularl_td3.policies.predicting import Policy, take_over_episodes
from modularl_td3.storage.folder import RunFolder
from modularl_td3.storage.metrics_file import read_metrics
from modularl_td3.training.algorithms import Algorithm, Replaying
from modularl_td3.training.evaluation import Score, score, score_on

EVALUATION_SEEDS = 1_000_000  # away from those of the training environments
COUNTS = ("step", "updates", "episodes")

Row = dict[str, float]


class Run:
    """A training run: what `train` and `resume` return, and what a callback is given.

    Attributes:
        path: Its folder.
        step: The environment steps so far, or the updates of an offline run.
        learner: Its learner, whose `loss` holds the networks.
        replay_buffer: The main replay buffer, or None if the recipe has none.
        stopping: Whether `stop` has been called.
    """

    def __init__(
        self,
        path: Path,
        algorithm: Algorithm,
        env: EnvSource | None,
        *,
        seed: int,
        device: torch.device,
        envs_at_once: int,
        compile: bool,
    ) -> None:
        self.path = path
        self.step = 0
        self.stopping = False
        self.learner = algorithm.learner
        self.replay_buffer: TensorDictReplayBuffer | None = (
            algorithm.replay.main if isinstance(algorithm, Replaying) else None
        )
        self._algorithm, self._env, self._seed, self._device = algorithm, env, seed, device
        self._envs_at_once, self._compile = envs_at_once, compile
        # While the run goes on, this calls a function with the envs that collect.
        self.lend: Callable[[Callable[..., Score]], Score] | None = None
        self._latest_copy: Policy | None = None
        self._metrics_file = RunFolder(path).metrics.absolute()
        self._rows: list[Row] = []
        self._rows_version: tuple[int, int] | None = None

    @property
    def policy(self) -> Policy:
        """A copy of the current policy, without exploration, on the run's device.

        Its `predict` goes on with the episodes of the copy before it, until `reset`. Each access
        builds the network anew, so keep it in a variable in a control loop.
        """
        policy = self._copy_of_policy()
        take_over_episodes(policy, self._latest_copy, compile=self._compile)
        self._latest_copy = policy
        return policy

    @property
    def metrics(self) -> list[Row]:
        """The rows of metrics.csv so far, oldest first. Each has only the columns that it fills."""
        status = self._metrics_file.stat()
        version = (status.st_size, status.st_mtime_ns)
        if version != self._rows_version:  # a callback may ask after every batch
            self._rows, self._rows_version = _read_rows(self._metrics_file), version
        return [dict(row) for row in self._rows]

    def stop(self) -> None:
        """Save and return from `train` or `resume` once this batch is done. It can be resumed."""
        self.stopping = True

    def evaluate(
        self,
        episodes: int = 10,
        *,
        seed: int | None = None,
        env: EnvSource | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        num_envs: int | None = None,
    ) -> Tensor:
        """Return one return per episode. Without a seed, the episodes are the same every time.

        Args:
            env: Another environment than the run's. It does not get the run's `env_kwargs`.
            env_kwargs: Arguments for the environment, laid over the run's.
            num_envs: The most environments to open at once. By default, as many as training had.
        """
        return self.score(
            episodes, seed=seed, env=env, env_kwargs=env_kwargs, num_envs=num_envs
        ).returns

    def score(
        self,
        episodes: int = 10,
        *,
        seed: int | None = None,
        env: EnvSource | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        num_envs: int | None = None,
    ) -> Score:
        """Like `evaluate`, but with `returns` and a `success_rate`, None without "is_success"."""
        seed = self._seed + EVALUATION_SEEDS if seed is None else seed
        if self.lend and env is None and not env_kwargs and num_envs is None:
            count, policy = checks.count("episodes", episodes, least=1), self._copy_of_policy()
            return self.lend(partial(score_on, policy=policy, episodes=count, seed=seed))
        env = self._env if env is None else env
        if env is None:
            raise InputError("The run has no environment to evaluate on. Give one as env=.")
        return score(
            self._copy_of_policy(),
            bind_env(env, env_kwargs),
            episodes=episodes,
            device=self._device,
            seed=seed,
            num_envs=self._envs_at_once if num_envs is None else num_envs,
        )

    def _copy_of_policy(self) -> Policy:
        algorithm = self._algorithm
        weights = algorithm.keeper.policy.state_dict()
        return evaluation_policy(
            algorithm.actor, algorithm.architecture, weights, algorithm.offsets
        ).to(self._device)


def _read_rows(path: Path) -> list[Row]:
    columns = {name: values.tolist() for name, values in read_metrics(path).items()}
    return [
        {
            name: int(value) if name in COUNTS else value
            for name, value in zip(columns, values, strict=True)
            if not math.isnan(value)
        }
        for values in zip(*columns.values(), strict=True)
    ]
