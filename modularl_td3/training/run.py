"""What `train` and `resume` return."""

from pathlib import Path

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.data import TensorDictReplayBuffer

from modularl_td3.envs.make import EnvSource
from modularl_td3.policies.loading import evaluation_policy
from modularl_td3.training.algorithms import Algorithm
from modularl_td3.training.evaluation import evaluate

EVALUATION_SEEDS = 1_000_000  # away from those of the training environments


class Run:
    """A run's parts as they are now.

    Attributes:
        path: Its folder.
        step: The environment steps so far.
        learner: Its learner, whose `loss` holds the networks.
        replay_buffer: The main replay buffer, or None if the recipe has none.
    """

    def __init__(
        self, path: Path, algorithm: Algorithm, env: EnvSource, seed: int, device: torch.device
    ) -> None:
        self.path = path
        self.step = 0
        self.learner = algorithm.learner
        self.replay_buffer: TensorDictReplayBuffer | None = algorithm.replay_buffer
        self._algorithm, self._env, self._seed, self._device = algorithm, env, seed, device

    @property
    def policy(self) -> TensorDictModule:
        """A copy of the current policy, without exploration, on the run's device."""
        algorithm = self._algorithm
        weights = algorithm.network.state_dict()
        return evaluation_policy(algorithm.actor, algorithm.architecture, weights).to(self._device)

    def evaluate(self, episodes: int = 10, *, seed: int | None = None) -> Tensor:
        """Return one return per episode. Without a seed, the episodes are the same every time."""
        seed = self._seed + EVALUATION_SEEDS if seed is None else seed
        return evaluate(self.policy, self._env, episodes=episodes, device=self._device, seed=seed)
