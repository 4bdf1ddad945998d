"""Modules that follow a policy and make its actions explore.

Like TorchRL's own, they act when the exploration type is RANDOM or unset, whatever the training
flag. Their settings are buffers: change one in place, as in `noise.sigma.fill_(0.2)`.
"""

import warnings
from abc import abstractmethod

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.data import Categorical, Composite, TensorSpec
from torchrl.envs.utils import ExplorationType, exploration_type

from modularl_td3 import checks
from modularl_td3.errors import InputError
from modularl_td3.modules.bounds import ActionBounds
from modularl_td3.modules.env_state import (
    ADD_IS_INIT,
    EnvState,
    episode_starts,
    save_without_sharing,
)


class Exploration(TensorDictModuleBase):
    """Replaces the action, and counts in `env_steps` the actions that it has replaced."""

    env_steps: Tensor
    decay_steps: Tensor

    def __init__(self, action_spec: TensorSpec, action_key: NestedKey) -> None:
        super().__init__()
        self.action_key = action_key
        self.in_keys = [action_key]
        self.out_keys = [action_key]
        self.env_steps = torch.tensor(0, device=action_spec.device)
        save_without_sharing(self, "env_steps")

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if exploration_type() not in (ExplorationType.RANDOM, None):
            return tensordict
        action = tensordict[self.action_key]
        if self.env_steps.device != action.device:
            self.env_steps = self.env_steps.to(action.device)
        tensordict.set(self.action_key, self.explore(action, tensordict))
        self.env_steps.add_(tensordict.batch_size.numel())
        return tensordict

    @abstractmethod
    def explore(self, action: Tensor, tensordict: TensorDictBase) -> Tensor: ...

    def _env_state(self, *name: str | float) -> EnvState:
        """The name has the settings, since two kinds of noise may be added to one action."""
        state = EnvState(self.action_key, *name)
        self.out_keys = [*self.out_keys, state.key]
        return state

    def _keep(self, name: str, value: float | None) -> None:
        tensor = None if value is None else torch.tensor(value, device=self.env_steps.device)
        self.register_buffer(name, tensor)

    def _keep_schedule(
        self, name: str, initial: float, final: float | None, steps: int | None, *, most: float
    ) -> None:
        initial = checks.amount(name, initial, most=most)
        if (final is None) != (steps is None):
            raise InputError(
                f"final_{name} is {final} and decay_steps is {steps}. Give both or neither."
            )
        if final is not None:
            final = checks.amount(f"final_{name}", final, most=initial)
            steps = checks.count("decay_steps", steps, least=1)
        self._keep(name, initial)
        self._keep(f"final_{name}", final)
        self._keep("decay_steps", steps)

    def _decayed(self, initial: Tensor, final: Tensor | None) -> Tensor:
        if final is None:
            return initial
        progress = (self.env_steps / self.decay_steps).clamp(max=1)
        return initial.lerp(final, progress.to(initial.dtype))


class AdditiveNoise(Exploration):
    """Adds noise measured in each dimension's half-range, and clips the sum to the bounds."""

    def __init__(self, action_spec: TensorSpec, action_key: NestedKey) -> None:
        super().__init__(action_spec, action_key)
        self.bounds = ActionBounds.from_spec(action_spec, action_key)

    def explore(self, action: Tensor, tensordict: TensorDictBase) -> Tensor:
        noise = self.shape_noise(torch.randn_like(action), tensordict)
        return self.bounds.clamp(action + noise * self.bounds.half_range)

    @abstractmethod
    def shape_noise(self, normal: Tensor, tensordict: TensorDictBase) -> Tensor:
        """Turn a standard normal draw into this step's noise."""


class GaussianNoise(AdditiveNoise):
    """Independent normal noise, whose σ is a fraction of each dimension's half-range.

    With `final_sigma`, σ falls linearly to it over `decay_steps` steps, summed over environments.

    >>> from tensordict import TensorDict
    >>> from torchrl.data import Bounded
    >>> noise = GaussianNoise(Bounded(-2, 2, (1,)), sigma=0.5, final_sigma=0.0, decay_steps=8)
    >>> step = noise(TensorDict(action=torch.zeros(4, 1), batch_size=[4]))
    >>> noise.current_sigma
    tensor(0.2500)
    """

    sigma: Tensor
    final_sigma: Tensor | None

    def __init__(
        self,
        action_spec: TensorSpec,
        *,
        sigma: float = 0.1,
        final_sigma: float | None = None,
        decay_steps: int | None = None,
        action_key: NestedKey = "action",
    ) -> None:
        super().__init__(action_spec, action_key)
        self._keep_schedule("sigma", sigma, final_sigma, decay_steps, most=torch.inf)

    @property
    def current_sigma(self) -> Tensor:
        """σ after the decay so far."""
        return self._decayed(self.sigma, self.final_sigma)

    def shape_noise(self, normal: Tensor, tensordict: TensorDictBase) -> Tensor:
        return self.current_sigma * normal


class OUNoise(GaussianNoise):
    """Ornstein-Uhlenbeck noise, x ← (1 - θ) x + σ N(0, 1), from x = 0 at each episode's start.

    Each environment has its own x. σ is scaled and decays as in `GaussianNoise`.

    >>> from tensordict import TensorDict
    >>> from torchrl.data import Bounded
    >>> step = TensorDict(action=torch.zeros(4, 1), is_init=torch.ones(4, 1).bool(), batch_size=[4])
    >>> OUNoise(Bounded(-2, 2, (1,)))(step)["action"].shape
    torch.Size([4, 1])
    """

    theta: Tensor

    def __init__(
        self,
        action_spec: TensorSpec,
        *,
        theta: float = 0.15,
        sigma: float = 0.2,
        final_sigma: float | None = None,
        decay_steps: int | None = None,
        action_key: NestedKey = "action",
    ) -> None:
        super().__init__(
            action_spec,
            sigma=sigma,
            final_sigma=final_sigma,
            decay_steps=decay_steps,
            action_key=action_key,
        )
        self.in_keys = [action_key, "is_init"]
        self._keep("theta", checks.amount("theta", theta, most=1))
        self.state = self._env_state("ou", theta, sigma)
        self._warned = False

    def shape_noise(self, normal: Tensor, tensordict: TensorDictBase) -> Tensor:
        state = self.state.read(tensordict, normal.shape, normal)
        if "is_init" in tensordict:
            is_init = episode_starts(tensordict, tensordict.shape, ndim=state.ndim)
            state = state.masked_fill(is_init, 0)
        elif not self._warned:
            self._warned = True
            warnings.warn(
                f"OUNoise got no 'is_init', so its noise runs on across episodes. {ADD_IS_INIT}",
                stacklevel=2,
            )
        noise = state * (1 - self.theta) + self.current_sigma * normal
        self.state.write(tensordict, noise)
        return noise


class HeldNoise(GaussianNoise):
    """Normal noise of which each environment keeps its last draw with probability `hold`.

    A draw that lasts moves a heavy system further than fresh ones, which cancel out. An episode
    starts with a new one. σ is scaled and decays as in `GaussianNoise`.

    >>> from tensordict import TensorDict
    >>> from torchrl.data import Bounded
    >>> noise = HeldNoise(Bounded(-1, 1, (1,)), hold=1)
    >>> first, second = (noise(TensorDict(action=[0.0], is_init=[new])) for new in (True, False))
    >>> torch.equal(first["action"], second["action"])
    True
    """

    hold: Tensor

    def __init__(
        self,
        action_spec: TensorSpec,
        *,
        hold: float = 0.5,
        sigma: float = 0.2,
        final_sigma: float | None = None,
        decay_steps: int | None = None,
        action_key: NestedKey = "action",
    ) -> None:
        super().__init__(
            action_spec,
            sigma=sigma,
            final_sigma=final_sigma,
            decay_steps=decay_steps,
            action_key=action_key,
        )
        self.in_keys = [action_key, "is_init"]
        self._keep("hold", checks.amount("hold", hold, most=1))
        self.draws = self._env_state("held", hold, sigma)

    def shape_noise(self, normal: Tensor, tensordict: TensorDictBase) -> Tensor:
        is_init = episode_starts(tensordict, tensordict.shape, ndim=normal.ndim)
        last = self.draws.read(tensordict, normal.shape, normal)
        holds = torch.rand(is_init.shape, device=normal.device) < self.hold
        # Zero marks an environment first met in the middle of an episode.
        draws = torch.where(holds & ~is_init & (last != 0), last, normal)
        self.draws.write(tensordict, draws)
        return self.current_sigma * draws


class EpisodeNoise(AdditiveNoise):
    """Normal noise whose σ each environment draws uniformly at the start of each episode.

    >>> from tensordict import TensorDict
    >>> from torchrl.data import Bounded
    >>> step = TensorDict(action=torch.zeros(8, 2), is_init=torch.ones(8, 1).bool(), batch_size=[8])
    >>> EpisodeNoise(Bounded(-1, 1, (2,)), sigma_max=0.8)(step)["action"].shape
    torch.Size([8, 2])
    """

    sigma_min: Tensor
    sigma_max: Tensor

    def __init__(
        self,
        action_spec: TensorSpec,
        *,
        sigma_min: float = 0.001,
        sigma_max: float = 0.4,
        action_key: NestedKey = "action",
    ) -> None:
        super().__init__(action_spec, action_key)
        self.in_keys = [action_key, "is_init"]
        self._keep("sigma_max", checks.amount("sigma_max", sigma_max))
        self._keep("sigma_min", checks.amount("sigma_min", sigma_min, most=sigma_max))
        self.sigmas = self._env_state("sigma", sigma_min, sigma_max)

    def shape_noise(self, normal: Tensor, tensordict: TensorDictBase) -> Tensor:
        is_init = episode_starts(tensordict, tensordict.shape, ndim=normal.ndim)
        sigmas = self.sigmas.read(tensordict, is_init.shape, normal)
        drawn = self.sigma_min + (self.sigma_max - self.sigma_min) * torch.rand_like(sigmas)
        # Zero marks an environment first met in the middle of an episode.
        sigmas = torch.where(is_init | (sigmas == 0), drawn, sigmas)
        self.sigmas.write(tensordict, sigmas)
        return sigmas * normal


class EpsilonGreedy(Exploration):
    """Takes a uniformly random discrete action with probability ε, which decays linearly.

    >>> from torchrl.data import Categorical
    >>> EpsilonGreedy(Categorical(3), epsilon=0.5, decay_steps=1000).current_epsilon
    tensor(0.5000)
    """

    epsilon: Tensor
    final_epsilon: Tensor

    def __init__(
        self,
        action_spec: TensorSpec,
        *,
        epsilon: float = 1.0,
        final_epsilon: float = 0.05,
        decay_steps: int,
        action_key: NestedKey = "action",
    ) -> None:
        super().__init__(action_spec, action_key)
        self.num_actions = _num_actions(action_spec, action_key)
        if not self.num_actions:
            raise InputError(
                f"EpsilonGreedy needs a Categorical spec for {action_key!r}, but got "
                f"{action_spec}. For continuous actions use GaussianNoise."
            )
        self._keep_schedule("epsilon", epsilon, final_epsilon, decay_steps, most=1)

    @property
    def current_epsilon(self) -> Tensor:
        """ε after the decay so far."""
        return self._decayed(self.epsilon, self.final_epsilon)

    def explore(self, action: Tensor, tensordict: TensorDictBase) -> Tensor:
        at_random = torch.rand(action.shape, device=action.device) < self.current_epsilon
        return torch.where(at_random, torch.randint_like(action, self.num_actions), action)


class RandomWarmup(Exploration):
    """Takes uniformly random actions in each call that starts before `steps` environment steps.

    >>> from tensordict import TensorDict
    >>> from torchrl.data import Bounded
    >>> warmup = RandomWarmup(Bounded(-1, 1, (1,)), steps=1)
    >>> [warmup(TensorDict(action=[0.0]))["action"].item() == 0 for _ in range(2)]
    [False, True]
    """

    steps: Tensor

    def __init__(
        self, action_spec: TensorSpec, *, steps: int, action_key: NestedKey = "action"
    ) -> None:
        super().__init__(action_spec, action_key)
        self.num_actions = _num_actions(action_spec, action_key)
        self.bounds = None if self.num_actions else ActionBounds.from_spec(action_spec, action_key)
        self._keep("steps", checks.count("steps", steps, least=0))

    def explore(self, action: Tensor, tensordict: TensorDictBase) -> Tensor:
        if self.bounds is None:
            uniform = torch.randint_like(action, self.num_actions)
        else:
            low, high = self.bounds.low, self.bounds.high
            uniform = low.lerp(high, torch.rand_like(action, dtype=low.dtype))
            action = action.clamp(low, high)  # a user's actor may leave them
        return torch.where(self.env_steps < self.steps, uniform, action)


def _num_actions(spec: TensorSpec, key: NestedKey) -> int:
    """0 unless the action is an index."""
    if isinstance(spec, Composite):
        spec = spec.get(key, None)
    return int(spec.space.n) if type(spec) is Categorical else 0
