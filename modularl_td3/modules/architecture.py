"""Everything needed to rebuild a run's networks without its environment."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import Bounded, Categorical, TensorSpec
from torchrl.envs import EnvBase

from modularl_td3 import checks
from modularl_td3.errors import InputError
from modularl_td3.modules.bounds import ActionBounds

BOOKKEEPING = frozenset({"is_init", "step_count", "traj_count", "episode_reward"})


@dataclass(frozen=True)
class Entry:
    """One tensor of one environment's observation."""

    key: NestedKey
    shape: tuple[int, ...]
    dtype: str = "float32"

    def check(self, value: Tensor | None) -> Tensor:
        if value is None:
            raise InputError(f"the input has no entry {self.key!r}, which the network reads.")
        if value.shape[value.ndim - len(self.shape) :] != self.shape:
            raise InputError(
                f"{self.key!r} has shape {list(value.shape)}, but the network was built for "
                f"{list(self.shape)} after any batch dimensions."
            )
        return value

    def flatten(self, value: Tensor | None) -> Tensor:
        """[..., *shape] -> [..., size]"""
        value = self.check(value)
        return value.flatten(-len(self.shape)) if self.shape else value.unsqueeze(-1)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What the networks read and write, and their sizes.

    Continuous actions have `action_shape` and flat bounds; discrete ones have `num_actions`.

    >>> from modularl_td3.envs.make import make_env
    >>> architecture = Architecture.from_env(make_env("Pendulum-v1"), history=4)
    >>> architecture.observation_size, architecture.action_high, architecture.input_keys
    (3, (2.0,), ['history'])
    """

    observations: tuple[Entry, ...]
    action_shape: tuple[int, ...] = ()
    action_low: tuple[float, ...] = ()
    action_high: tuple[float, ...] = ()
    num_actions: int = 0
    hidden_sizes: tuple[int, ...] = (256, 256)
    dense: bool = False
    normalize: bool = False
    history: int = 0
    history_layers: int = 1
    history_heads: int = 4
    history_size: int = 64

    def __post_init__(self) -> None:
        if not self.observations:
            raise InputError("the environment has no observation for the networks to read.")
        if not isinstance(self.hidden_sizes, Sequence):
            raise InputError(
                f"hidden_sizes is {self.hidden_sizes!r}. Give one width a layer, as in (256, 256)."
            )
        sizes = tuple(checks.count("a hidden size", size, least=1) for size in self.hidden_sizes)
        object.__setattr__(self, "hidden_sizes", sizes)
        if self.dense and len(sizes) < 2:
            raise InputError(
                f"dense needs at least two hidden layers, but hidden_sizes is {sizes}. Add one."
            )
        checks.count("history", self.history, least=0)
        if self.history and "history" in self.observation_keys:
            raise InputError(
                "the observation has an entry named 'history', the key that the window is written "
                "to. Rename it with gymnasium.wrappers.TransformObservation."
            )
        for name in ("history_layers", "history_heads", "history_size"):
            checks.count(name, getattr(self, name), least=1)
        if self.history_size % self.history_heads:
            raise InputError(
                f"history_size is {self.history_size}, but must be a multiple of history_heads, "
                f"which is {self.history_heads}."
            )

    @classmethod
    def from_env(cls, env: EnvBase, **options: Any) -> Self:
        """Read the specs of a batched or unbatched env. `options` set the other fields."""
        batch_dims = len(env.batch_size)
        specs = env.full_observation_spec.items(include_nested=True, leaves_only=True)
        observations = tuple(
            Entry(key, tuple(spec.shape[batch_dims:]), str(spec.dtype).removeprefix("torch."))
            for key, spec in specs
            if (key if isinstance(key, str) else key[-1]) not in BOOKKEEPING
            or key in getattr(env, "declared_keys", ())
        )
        if env.action_keys != ["action"]:
            raise InputError(
                f"the environment's action keys are {env.action_keys}, but the networks write one "
                "'action'. Rename it with torchrl.envs.RenameTransform."
            )
        actions = _describe_actions(env.full_action_spec["action"], batch_dims)
        return cls(observations=observations, **actions, **options)

    def to_json(self) -> dict[str, Any]:
        """Return plain values that `json.dumps` accepts."""
        return asdict(self)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        observations = tuple(Entry(**_with_tuples(entry)) for entry in saved["observations"])
        return cls(**{**_with_tuples(saved), "observations": observations})

    @property
    def observation_keys(self) -> list[NestedKey]:
        return [entry.key for entry in self.observations]

    @property
    def input_keys(self) -> list[NestedKey]:
        """The keys that the networks read, besides a critic's action."""
        return ["history"] if self.history else self.observation_keys

    @property
    def observation_size(self) -> int:
        return sum(math.prod(entry.shape) for entry in self.observations)

    @property
    def window_shape(self) -> tuple[int, int]:
        """The shape of one environment's "history". The last feature marks the filled rows."""
        return self.history, self.observation_size + 1

    def flatten(self, observations: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
        """Join the tensors of `observation_keys` into one of shape [..., observation_size]."""
        pairs = zip(self.observations, observations, strict=True)
        parts = [entry.flatten(value).to(dtype) for entry, value in pairs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def _describe_actions(spec: TensorSpec, batch_dims: int) -> dict[str, Any]:
    shape = tuple(spec.shape[batch_dims:])
    if type(spec) is Categorical and not shape:
        return {"num_actions": int(spec.space.n)}
    if not (isinstance(spec, Bounded) and spec.dtype.is_floating_point):
        raise InputError(
            f"the action spec is a {type(spec).__name__} of shape {list(shape)}, but must be a "
            "Bounded of floats or a Categorical of shape []. "
            "A GymEnv gives the latter with categorical_action_encoding=True."
        )
    rows = (bound.reshape(-1, math.prod(shape)) for bound in (spec.space.low, spec.space.high))
    bounds = ActionBounds(*rows)
    if bounds.low.ndim > 1:
        raise InputError("the environments of the batch have different action bounds. Unify them.")
    return {
        "action_shape": shape,
        "action_low": tuple(bounds.low.tolist()),
        "action_high": tuple(bounds.high.tolist()),
    }


def _with_tuples(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}
