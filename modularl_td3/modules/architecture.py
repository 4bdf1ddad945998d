"""Everything needed to rebuild a run's networks without its environment."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import Bounded, Categorical, TensorSpec
from torchrl.envs import EnvBase, TransformedEnv

from modularl_td3 import checks
from modularl_td3.errors import InputError
from modularl_td3.internals.torchrl import info_entries
from modularl_td3.modules.bounds import ActionBounds
from modularl_td3.modules.entries import Entry, choose, dotted, joined, size_of
from modularl_td3.modules.images import SMALLEST_IMAGE, is_image
from modularl_td3.settings.declaration import settings_of
from modularl_td3.settings.network import NetworkSettings

BOOKKEEPING = frozenset({"is_init", "step_count", "traj_count", "episode_reward"})


@dataclass(frozen=True, kw_only=True)
class Architecture(NetworkSettings):
    """What the networks read and write, and their sizes.

    Continuous actions have `action_shape` and flat bounds; discrete ones have `num_actions`.

    `observations` are all of the environment's entries. `observed`, `input_keys`, the sizes and
    `flatten` describe what the actor sees of them, or the critic after `for_critic()`.

    >>> from modularl_td3 import make_env
    >>> architecture = Architecture.from_env(make_env("Pendulum-v1"), history=4)
    >>> architecture.observation_size, architecture.action_high, architecture.input_keys
    (3, (2.0,), ['history'])
    """

    observations: tuple[Entry, ...]
    action_shape: tuple[int, ...] = ()
    action_low: tuple[float, ...] = ()
    action_high: tuple[float, ...] = ()
    num_actions: int = 0
    pixel_ranges: tuple[tuple[str, int, int], ...] = ()  # of each image, unless it is 0 to 255
    frame_stack: int = 1
    actor_keys: tuple[NestedKey, ...] | None = None  # None is all of them
    critic_keys: tuple[NestedKey, ...] | None = None
    side: Literal["actor", "critic"] = "actor"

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
        if self.layer_norm and self.batch_norm:
            raise InputError(
                "layer_norm and batch_norm are both on, perhaps one by the recipe's default. "
                "Turn one of them off."
            )
        for name, known in settings_of(NetworkSettings).items():
            if known.kind in (int, str):
                object.__setattr__(self, name, known.convert(getattr(self, name)))
        for name in ("actor_keys", "critic_keys"):
            if (keys := getattr(self, name)) is not None:
                object.__setattr__(self, name, choose(name, keys, self.observations))
        self._check_history()

    def _check_history(self) -> None:
        written = [window.key for window in self.kept]
        for entry in self.observations:
            if entry.key in written:
                raise InputError(
                    f"the observation has an entry named {entry.key!r}, the key that a window is "
                    "written to. Rename it with gymnasium.wrappers.TransformObservation."
                )
        if twice := [key for key in written if written.count(key) > 1]:
            raise InputError(
                f"the frames of two images would both be stacked under {twice[0]!r}. "
                "Rename one with gymnasium.wrappers.TransformObservation."
            )
        if self.history_size % self.history_heads:
            raise InputError(
                f"history_size is {self.history_size}, but must be a multiple of history_heads, "
                f"which is {self.history_heads}."
            )

    @classmethod
    def from_env(cls, env: EnvBase, **options: Any) -> Self:
        """Read the specs of a batched or unbatched env. `options` set the other fields.

        What a TorchRL env reads from Gymnasium's info is left out, unless a side's keys name it.
        """
        named = {
            dotted(k) for side in ("actor_keys", "critic_keys") for k in _listed(options.get(side))
        }
        diagnostics = {key for key in info_entries(env) if dotted(key) not in named}
        batch_dims = len(env.batch_size)
        specs = env.full_observation_spec.items(include_nested=True, leaves_only=True)
        observations = tuple(
            Entry(key, tuple(spec.shape[batch_dims:]), str(spec.dtype).removeprefix("torch."))
            for key, spec in specs
            if key not in diagnostics
            if (key if isinstance(key, str) else key[-1]) not in BOOKKEEPING
            or key in _declared(env, "declared_keys")
        )
        if env.action_keys != ["action"]:
            raise InputError(
                f"the environment's action keys are {env.action_keys}, but the networks write one "
                "'action'. Rename it with torchrl.envs.RenameTransform."
            )
        actions = _describe_actions(env.full_action_spec["action"], batch_dims)
        if options.get("actor_keys") is None:  # a simulator keeps privileged groups from the actor
            options["actor_keys"] = _declared(env, "actor_keys") or None
        bounds = dict(_declared(env, "pixel_ranges"))
        ranges = [
            (dotted(e.key), *bounds[e.key]) for e in observations if is_image(e) and e.key in bounds
        ]
        options.setdefault("pixel_ranges", tuple(ranges))
        return cls(observations=observations, **actions, **options)

    def to_json(self) -> dict[str, Any]:
        """Return plain values that `json.dumps` accepts."""
        return asdict(self)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """Undo `to_json`."""
        observations = tuple(Entry(**_with_tuples(entry)) for entry in saved["observations"])
        return cls(**{**_with_tuples(saved), "observations": observations})

    def for_actor(self) -> Self:
        """Return the architecture to build an actor from: it observes `actor_keys`."""
        return replace(self, side="actor")

    def for_critic(self) -> Self:
        """Return the architecture to build a critic from: it observes `critic_keys`."""
        return replace(self, side="critic")

    def without_critic(self) -> Self:
        """Return what a trained policy needs, as if the environment had only `actor_keys`."""
        observed = self._seen_by("actor")
        return replace(self, observations=observed, actor_keys=None, critic_keys=None, side="actor")

    @property
    def observed(self) -> tuple[Entry, ...]:
        """The entries that the network observes, in the environment's order."""
        return self._seen_by(self.side)

    @property
    def observation_keys(self) -> list[NestedKey]:
        """The keys of the observed entries."""
        return [entry.key for entry in self.observed]

    @property
    def input_keys(self) -> list[NestedKey]:
        """The keys that the default networks read, besides a critic's action."""
        entries = self.images if self.history else self.observed
        window = [self.window_key] if self.history and self.vectors else []
        return [*window, *(self.stacks.get(entry, entry).key for entry in entries)]

    @property
    def images(self) -> tuple[Entry, ...]:
        """The observed entries that go through a convolutional encoder."""
        return tuple(filter(self._is_image, self.observed))

    @property
    def all_images(self) -> tuple[Entry, ...]:
        """The images that the actor or the critic observes."""
        seen = (*self._seen_by("actor"), *self._seen_by("critic"))
        return tuple(dict.fromkeys(filter(self._is_image, seen)))

    @property
    def vectors(self) -> tuple[Entry, ...]:
        """The observed entries that are no images, which are flattened and joined."""
        return self._vectors(self.side)

    @property
    def vector_size(self) -> int:
        """The numbers in `vectors`."""
        return size_of(self.vectors)

    @property
    def observation_size(self) -> int:
        """The numbers in one flattened observation, pixels included."""
        return size_of(self.observed)

    @property
    def action_size(self) -> int:
        """The numbers in one continuous action."""
        return len(self.action_low)

    @property
    def window_key(self) -> str:
        """A critic that observes other entries than the actor has a window of its own."""
        return self._window_key(self.side)

    @property
    def windows(self) -> dict[str, Self]:
        """The key of each history window, and the architecture of the network that reads it."""
        sides = (self.for_actor(), self.for_critic()) if self.history else ()
        return {side.window_key: side for side in sides if side.vectors}

    @property
    def stacks(self) -> dict[Entry, Entry]:
        """Each of `all_images`, and the entry that holds its last frames, if they are stacked."""
        frames = self.history or self.frame_stack
        return {
            image: Entry(_stack_key(image), (frames, *image.shape), image.dtype)
            for image in self.all_images
            if frames > 1
        }

    @property
    def kept(self) -> tuple[Entry, ...]:
        """All that a `HistoryWindow` keeps from step to step: windows, then stacks of frames."""
        sides = [side for side in ("actor", "critic") if self.history and self._vectors(side)]
        shapes = {self._window_key(side): self._window_shape(side) for side in sides}
        return (*(Entry(key, shape) for key, shape in shapes.items()), *self.stacks.values())

    @property
    def window_shape(self) -> tuple[int, int]:
        """The shape of one environment's window. The last feature marks the filled rows."""
        return self._window_shape(self.side)

    def unused_image_settings(self) -> dict[str, tuple[str, str]]:
        """Return those without effect, each with what would have to change, and to what."""
        names = ("frame_stack", "encoder_channels", "encoder_size")
        if self.flat_images:
            return dict.fromkeys(names, ("flat_images", "false"))
        if not self.all_images:
            image = f"an image: a uint8 entry of at least {SMALLEST_IMAGE}×{SMALLEST_IMAGE} pixels"
            return dict.fromkeys(names, ("what the networks observe", image))
        return {"frame_stack": ("history", "0")} if self.history else {}

    def flatten(self, observations: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
        """Join the tensors of `observation_keys` into one of shape [..., observation_size]."""
        values = dict(zip(self.observation_keys, observations, strict=True))
        return joined(self.observed, values, dtype)

    def _is_image(self, entry: Entry) -> bool:
        return not self.flat_images and is_image(entry)

    def _vectors(self, side: str) -> tuple[Entry, ...]:
        return tuple(entry for entry in self._seen_by(side) if not self._is_image(entry))

    def _window_shape(self, side: str) -> tuple[int, int]:
        return self.history, size_of(self._vectors(side)) + 1

    def _seen_by(self, side: str) -> tuple[Entry, ...]:
        keys = self.critic_keys if side == "critic" else self.actor_keys
        return tuple(entry for entry in self.observations if keys is None or entry.key in keys)

    def _window_key(self, side: str) -> str:
        return "history" if self._vectors(side) == self._vectors("actor") else "critic_history"


def _stack_key(image: Entry) -> str:
    return f"{dotted(image.key)}_frames".replace(".", "_")


def _listed(keys: Any) -> Sequence[Any]:
    return (
        [key for key in keys if isinstance(key, str | tuple)]
        if isinstance(keys, list | tuple)
        else [keys or ""]
    )


def _declared(env: EnvBase, name: str) -> Sequence[Any]:
    """What an env of `make_env` lists under this name."""
    while isinstance(env, TransformedEnv):
        env = env.base_env
    # Not getattr, which a SerialEnv or ParallelEnv would pass on to workers that may not run yet.
    return vars(env).get(name) or ()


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
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return {name: frozen(value) for name, value in values.items()}
