"""The TD3 agent of ModulaRL 0.1.5, on this package's operators."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrl.data import Bounded
from torchrl.envs.utils import ExplorationType, set_exploration_type

from modularl_td3 import checks, defaults
from modularl_td3.agents import saving
from modularl_td3.agents.plain_loss import PlainLoss
from modularl_td3.errors import InputError
from modularl_td3.learners.td3 import TD3Learner
from modularl_td3.modules.exploration import GaussianNoise
from modularl_td3.objectives.support.functional import evaluating

LOG_EVERY = 100  # calls of `observe`

# The buffer's keys, in the order of `observe`'s arguments, and the loss's names for them.
KEYS = {
    "observations": "observation",
    "actions": "action",
    "rewards": ("next", "reward"),
    "next_observations": ("next", "observation"),
    "dones": ("next", "terminated"),
}


class TD3:
    """Acts in your environment loop, and learns from what you let it observe.

    Settings are attributes, and may be assigned to during training.

    Args:
        actor: has `get_action(obs)`, `low_action` and `high_action`.
        qf1, qf2: the critics, which are called as `qf(obs, action)`.
        actor_optimizer, qf_optimizer: the actor's optimiser, and one for both critics.
        replay_buffer: a TorchRL replay buffer, or anything with its `extend` and `sample`.
        learning_starts: the calls of `observe` before the first update.
        tau: the fraction of the way that a soft update moves the target networks.
        exploration_noise, policy_noise, noise_clip: σ of the exploration noise, σ of the target
            smoothing and its limit, as fractions of each dimension's half-range.
        policy_frequency: the critics' updates for each of the actor's.
        burning_action_func: gives the actions for a batch of observations until `learning_starts`.
        writer: gets the losses through `add_scalar`, as TensorBoard's `SummaryWriter` does.

    >>> from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
    >>> class Actor(nn.Linear):
    ...     low_action, high_action = -2, 2
    ...     def get_action(self, obs):
    ...         return 2 * self(obs).tanh()
    >>> actor, critics = Actor(3, 1), nn.ModuleList(nn.Bilinear(3, 1, 1) for _ in range(2))
    >>> optimizers = torch.optim.Adam(actor.parameters()), torch.optim.Adam(critics.parameters())
    >>> buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(1000))
    >>> agent = TD3(actor, *critics, *optimizers, buffer)
    >>> obs = torch.randn(4, 3)
    >>> agent.observe(obs, agent.act_train(obs), torch.ones(4), obs + 1, torch.zeros(4))
    >>> agent.global_step, len(agent.rb)
    (1, 4)
    """

    def __init__(
        self,
        actor: nn.Module,
        qf1: nn.Module,
        qf2: nn.Module,
        actor_optimizer: Optimizer,
        qf_optimizer: Optimizer,
        replay_buffer: Any,
        gamma: float = 0.99,
        batch_size: int = 32,
        learning_starts: int = 0,
        tau: float = defaults.TAU,
        exploration_noise: float = 0.1,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
        policy_frequency: int = defaults.POLICY_DELAY,
        device: str | torch.device = "cpu",
        burning_action_func: Callable[[Tensor], Tensor] | None = None,
        writer: Any = None,
    ) -> None:
        self.actor: Any = actor.to(device)
        self.qf1 = qf1.to(device)
        self.qf2 = qf2.to(device)
        self.actor_optimizer = actor_optimizer
        self.qf_optimizer = qf_optimizer
        self.rb = replay_buffer
        self.gamma = gamma
        self.batch_size = batch_size
        self.learning_starts = learning_starts
        self.tau = tau
        self.exploration_noise = exploration_noise
        self.policy_noise = policy_noise
        self.noise_clip = noise_clip
        self.policy_frequency = policy_frequency
        self.device = device
        self.burning_action_func = burning_action_func
        self.writer = writer

        _check_trains("actor_optimizer", actor_optimizer, actor=actor)
        _check_trains("qf_optimizer", qf_optimizer, qf1=qf1, qf2=qf2)
        self._loss = PlainLoss(actor, [qf1, qf2])
        self._learner = TD3Learner(
            self._loss,
            batch_size=batch_size,
            optimizers=(actor_optimizer, qf_optimizer),
            compile=False,
        )
        self.target_actor, self.qf1_target, self.qf2_target = self._loss.target_modules()
        low, high = torch.atleast_1d(self._loss.min_action, self._loss.max_action)
        sigma = checks.amount("exploration_noise", exploration_noise)
        self._exploration = GaussianNoise(Bounded(low, high, device=low.device), sigma=sigma)
        self._actor_loss: Tensor | None = None
        self._apply_settings()
        self.init()

    def init(self) -> None:
        """Start counting steps, and their rate, from now."""
        self.global_step = self._first_step = 0
        self.start_time = time.time()

    def observe(
        self,
        batch_obs: Tensor,
        batch_actions: Tensor,
        batch_rewards: Tensor,
        batch_next_obs: Tensor,
        batch_dones: Tensor,
    ) -> None:
        """Store one transition for each environment, then `update`.

        `batch_dones` stops bootstrapping, so pass Gymnasium's `terminated` and not `truncated`.
        """
        given = batch_obs, batch_actions, batch_rewards, batch_next_obs, batch_dones
        columns = {key: value.detach().clone() for key, value in zip(KEYS, given, strict=True)}
        for key, column in columns.items():
            if not column.ndim or column.shape[:1] != batch_obs.shape[:1]:
                raise InputError(
                    f"{key} have shape {list(column.shape)} and observations "
                    f"{list(batch_obs.shape)}. Give each one row per environment."
                )
            if not column.isfinite().all():
                raise InputError(
                    f"{key} hold NaN or infinity at step {self.global_step + 1}, and were not "
                    "stored. Check the environment, and the actor for divergence."
                )
        self.rb.extend(TensorDict(columns, batch_size=batch_obs.shape[:1]))
        self.global_step += 1
        self.update()

    def act_train(self, batch_obs: Tensor) -> Tensor:
        """Return exploring actions: `burning_action_func`'s until `learning_starts`, if given."""
        if self.global_step < self.learning_starts and self.burning_action_func is not None:
            with torch.no_grad():
                return self.burning_action_func(batch_obs).to(self.device)
        self._exploration.sigma.fill_(self.exploration_noise)
        with set_exploration_type(ExplorationType.RANDOM):
            return self._exploration(TensorDict(action=self.act_eval(batch_obs)))["action"]

    def act_eval(self, batch_obs: Tensor) -> Tensor:
        """Return the actor's actions, without noise."""
        with torch.no_grad(), evaluating(self.actor.modules()):
            return self.actor.get_action(batch_obs.to(self.device))

    def update(self) -> None:
        """Once past `learning_starts`, update the critics, and the actor and targets when due."""
        if self.global_step <= self.learning_starts:
            return
        self._apply_settings()
        sample: TensorDictBase = self.rb.sample(self.batch_size)
        entries = {KEYS.get(key, key): value for key, value in sample.to(self.device).items()}
        batch = TensorDict(entries, sample.batch_size)
        self._actor_loss = self._learner.update(batch).get("loss_actor", self._actor_loss)
        if "priority_weight" in sample:
            buffer = getattr(self.rb, "buffer", self.rb)  # ModulaRL's wrapper holds TorchRL's
            buffer.update_priority(sample["index"], batch["td_error"].sqrt())
        if self.writer is not None and self.global_step % LOG_EVERY == 0:
            self._log()

    def save(self, path: str | Path) -> None:
        """Write the networks, their targets, the optimisers and the counts; not the buffer."""
        state = {
            "global_step": self.global_step,
            "learner": self._learner.state_dict(),
            "networks": self._weights(),
        }
        saving.write(path, state)

    def load(self, path: str | Path) -> None:
        """Go on from what `save` wrote. Call it after `init`, which would reset `global_step`."""
        state = saving.read(path)
        saving.check_fit(path, state["networks"], self._weights())
        self._learner.load_state_dict(state["learner"])
        self.init()
        self.global_step = self._first_step = state["global_step"]

    def load_actor(self, path: str | Path) -> None:
        """Give the actor and its target the actor that `save` wrote. The critics may differ."""
        networks = saving.read(path)["networks"].items()
        saved = {key.removeprefix("actor."): t for key, t in networks if key.startswith("actor.")}
        saving.check_fit(path, saved, self.actor.state_dict())
        self.actor.load_state_dict(saved)
        self.target_actor.load_state_dict(saved)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Copying parts the target modules from the memory that they view."""
        vars(self).update(state)
        self.target_actor, self.qf1_target, self.qf2_target = self._loss.target_modules()

    def _weights(self) -> dict[str, Any]:
        return nn.ModuleDict({"actor": self.actor, "qf1": self.qf1, "qf2": self.qf2}).state_dict()

    def _apply_settings(self) -> None:
        self._loss.gamma = self.gamma
        self._loss.policy_noise = self.policy_noise
        self._loss.noise_clip = self.noise_clip
        self._learner.policy_delay = checks.count(
            "policy_frequency", self.policy_frequency, least=1
        )
        self._learner.tau = self.tau

    def _log(self) -> None:
        values, target = self._loss.latest["pred_value"], self._loss.latest["target_value"]
        errors = (values - target).square()
        scalars = {
            "qf1_values": values[0],
            "qf2_values": values[1],
            "qf1_loss": errors[0],
            "qf2_loss": errors[1],
            "qf_loss": errors,
            "actor_loss": self._actor_loss,
        }
        for name, value in scalars.items():
            if value is not None:
                self.writer.add_scalar(f"losses/{name}", value.mean().item(), self.global_step)
        rate = (self.global_step - self._first_step) / max(time.time() - self.start_time, 1e-9)
        self.writer.add_scalar("charts/SPS", int(rate), self.global_step)


def _check_trains(name: str, optimizer: Optimizer, **networks: nn.Module) -> None:
    held = {weight for group in optimizer.param_groups for weight in group["params"]}
    for label, network in networks.items():
        if held.isdisjoint(network.parameters()):
            raise InputError(f"{name} holds no parameter of {label}, so it cannot learn. Add them.")
