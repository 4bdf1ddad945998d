"""The base class for tasks whose reset and step are tensor functions."""

from abc import abstractmethod
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from modularl_td3 import checks
from modularl_td3.envs.base import BatchedEnv, Observation, Outcome, Snapshot
from modularl_td3.envs.casts import TensorCasts
from modularl_td3.envs.random import Draws, EpisodeRandom
from modularl_td3.errors import InputError
from modularl_td3.leaves import leaves

State = dict[str, Tensor]


class TensorEnv(BatchedEnv):
    """A task written as three functions of a state whose tensors have one row per environment.

    This class adds the time limit, masked resets, seeding and snapshots. The functions must not
    turn a tensor into a Python value (use `torch.where`, not `if` or `.item()`), so that they can
    be compiled.

    Attributes:
        observation_space: The Gymnasium space of one environment's observations.
        action_space: The Gymnasium space of one environment's actions.
        max_episode_steps: The time limit, or None.

    >>> class Slider(TensorEnv):
    ...     observation_space = spaces.Box(-10, 10, (1,))
    ...     action_space = spaces.Box(-1, 1, (1,))
    ...     max_episode_steps = 5
    ...
    ...     def initial_state(self, random):
    ...         return {"position": random.uniform(-1, 1)}
    ...
    ...     def transition(self, state, action):
    ...         position = state["position"] + action
    ...         return {"position": position}, -position.abs(), False
    ...
    ...     def observe(self, state):
    ...         return state["position"]
    >>> Slider(num_envs=8).rollout(100).shape
    torch.Size([8, 5])
    """

    traceable = True

    observation_space: Space  # of one environment, as in Gymnasium
    action_space: Space
    max_episode_steps: int | None = None

    elapsed: Tensor

    def __init__(
        self,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
        *,
        max_episode_steps: int | None = None,
    ) -> None:
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(self, name, None), Space):
                raise InputError(f"{type(self).__name__} needs a Gymnasium space as its {name}.")
        super().__init__(
            num_envs=num_envs,
            observation_space=self.observation_space,
            action_space=self.action_space,
            device=device,
        )
        if max_episode_steps is not None:
            self.max_episode_steps = checks.count("max_episode_steps", max_episode_steps, least=1)
        self._leaves = list(leaves(self.observation_space))
        self._casts = TensorCasts(type(self).__name__)
        self.register_buffer("elapsed", torch.zeros(num_envs, 1, dtype=torch.int64, device=device))
        self.random = EpisodeRandom(num_envs, device)
        # Filled by the first reset: until a subclass is built, its initial_state may not run.
        self.state = nn.Module()

    @abstractmethod
    def initial_state(self, random: Draws) -> State:
        """Start an episode in every row, using `random.uniform` and `random.normal`."""

    @abstractmethod
    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor | bool]:
        """Return the next state, the reward and whether the episode terminated ([N] or [N, 1]).

        A `Discrete` action is an index from 0, whatever its space's `start`.
        """

    @abstractmethod
    def observe(self, state: State) -> Any:
        """Return an [N, ...] tensor, or dicts of them laid out like a Dict observation space."""

    def advance(self, action: Tensor) -> Outcome:
        expected = self.full_action_spec["action"].shape
        if action.shape != expected:
            raise self._wrong_shape("action", action, str(list(expected)))
        # The task gets copies, so it may change them or hand them on under other names.
        state = {name: buffer.clone() for name, buffer in self.state.named_buffers()}
        if not state:
            raise InputError(f"{type(self).__name__} has no state yet. Call reset() before step().")
        state, reward, terminated = self.transition(state, action)
        self._store(state)
        self.elapsed.add_(1)
        never = torch.zeros_like(self.elapsed, dtype=torch.bool)
        limit = self.max_episode_steps
        return Outcome(
            observation=self._observation(state),
            reward=self._casts.to(torch.float32, "reward", self._column("reward", reward)),
            terminated=self._casts.flag("terminated", self._column("terminated", terminated))
            if isinstance(terminated, Tensor)
            else never | terminated,
            truncated=never if limit is None else self.elapsed >= limit,
        )

    def restart(self, mask: Tensor) -> Observation:
        state = {}
        for name, fresh in self._draw_state(mask).items():
            rows = mask.reshape(-1, *[1] * (fresh.ndim - 1))
            state[name] = torch.where(rows, fresh, self.state.get_buffer(name))
        self._store(state)
        self.elapsed.masked_fill_(mask, 0)
        return self._observation(state)

    def check_health(self) -> None:
        self._casts.check()

    def snapshot(self) -> Snapshot:
        return {name: buffer.clone() for name, buffer in self.named_buffers()}

    def restore(self, snapshot: Snapshot) -> None:
        if any(name.startswith("state.") for name in snapshot):
            self._draw_state(torch.zeros_like(self.elapsed, dtype=torch.bool))
        buffers = dict(self.named_buffers())
        for name, saved in snapshot.items():
            if name not in buffers or buffers[name].shape != saved.shape:
                raise InputError(
                    f"the snapshot's entry {name!r} does not fit this {type(self).__name__}. "
                    "Restore it into the same task, with the same backend and num_envs."
                )
        for name, saved in snapshot.items():
            buffers[name].copy_(saved)

    def _set_seed(self, seed: int | None) -> None:
        self.random.seed(seed)

    def _draw_state(self, mask: Tensor) -> State:
        """Draw the next episode's first state, and make its buffers if they do not exist yet."""
        state = self.initial_state(self.random.next_episode(mask))
        for name, value in state.items():
            if value.shape[:1] != (self.num_envs,):
                raise self._wrong_shape(f"state {name!r}", value, f"[{self.num_envs}, ...]")
            if not hasattr(self.state, name):
                self.state.register_buffer(name, value.clone(memory_format=torch.contiguous_format))
        return state

    def _store(self, state: State) -> None:
        buffers = dict(self.state.named_buffers())
        if state.keys() != buffers.keys():
            raise InputError(
                f"{type(self).__name__}.transition returned the state {sorted(state)}, but "
                f"initial_state has {sorted(buffers)}. Return the same entries from both."
            )
        for name, buffer in buffers.items():
            if state[name].shape != buffer.shape:
                raise self._wrong_shape(f"state {name!r}", state[name], str(list(buffer.shape)))
            buffer.copy_(self._casts.to(buffer.dtype, f"state {name!r}", state[name]))

    def _observation(self, state: State) -> Observation:
        observed = self.observe(state)
        observation = {}
        for leaf in self._leaves:
            value, spec = leaf.pick(observed), self.full_observation_spec[leaf.key]
            name = f"observation {leaf.key!r}"
            if isinstance(leaf.space, spaces.Discrete):
                index = self._column(name, value) - int(leaf.space.start)
                value = index == torch.arange(leaf.shape[0], device=value.device)
                self._casts.require(value.any(-1), f"{name} is outside {leaf.space}. Widen that")
            elif not leaf.space.shape:
                value = self._column(name, value)
            if value.shape != spec.shape:
                raise self._wrong_shape(name, value, str(list(spec.shape)))
            observation[leaf.key] = self._casts.to(spec.dtype, name, value).contiguous()
        return observation

    def _column(self, name: str, value: Tensor) -> Tensor:
        if not isinstance(value, Tensor):
            raise InputError(
                f"{type(self).__name__}'s {name} is a {type(value).__name__}, but must be a "
                "tensor with one row per environment."
            )
        if value.shape not in ((self.num_envs,), (self.num_envs, 1)):
            raise self._wrong_shape(name, value, f"[{self.num_envs}] or [{self.num_envs}, 1]")
        return value.reshape(-1, 1)

    def _wrong_shape(self, name: str, value: Tensor, expected: str) -> InputError:
        return InputError(
            f"{type(self).__name__}'s {name} has shape {list(value.shape)}, but must be "
            f"{expected}: one row per environment."
        )
