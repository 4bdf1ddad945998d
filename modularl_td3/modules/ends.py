"""The ends of a network: how it reads observations and actions, and how it writes actions."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.bounds import ActionBounds
from modularl_td3.modules.entries import Entry, dotted, joined
from modularl_td3.modules.history import HistoryEncoder
from modularl_td3.modules.images import ImageEncoder
from modularl_td3.modules.normalizer import RunningNormalizer


class Observing(nn.Module):
    """The start of a network, which normalises, reads a history and encodes images."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self._keys, self._vectors = tuple(architecture.input_keys), architecture.vectors
        self.encoder: nn.Module = nn.Identity()
        size = architecture.vector_size
        if size and architecture.history:
            self.encoder = HistoryEncoder(architecture)
            size = self.encoder.size
        elif size and architecture.normalize:
            self.encoder = RunningNormalizer(size)
        ranges = {key: {"low": low, "high": high} for key, low, high in architecture.pixel_ranges}
        self.cameras = nn.ModuleList(
            ImageEncoder(
                image,
                architecture.stacks.get(image, image),
                channels=architecture.encoder_channels,
                size=architecture.encoder_size,
                **ranges.get(dotted(image.key), {}),
            )
            for image in architecture.images
        )
        self.size = size + len(self.cameras) * architecture.encoder_size

    def features(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        values = dict(zip(self._keys, inputs, strict=True))
        cameras = cast(Sequence[ImageEncoder], self.cameras)
        parts = [camera(values[camera.source.key]) for camera in cameras]
        if self._vectors and self.architecture.history:
            parts.append(self.encoder(inputs[0]))
        elif self._vectors:
            parts.append(self.encoder(joined(self._vectors, values, dtype)))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


class ObservationInput(Observing):
    """Turns the tensors of `architecture.input_keys` into [..., size] features.

    It normalises, reads a history and encodes images as the default networks do.

    Args:
        shareable: False makes `share_encoders` leave its image encoders alone.

    >>> from modularl_td3 import make_env
    >>> read = ObservationInput(Architecture.from_env(make_env("Pendulum-v1"), normalize=True))
    >>> read.size, read(torch.ones(8, 3)).shape
    (3, torch.Size([8, 3]))
    """

    precision: Tensor  # only its dtype counts, which follows the network's

    def __init__(self, architecture: Architecture, *, shareable: bool = True) -> None:
        super().__init__(architecture)
        for camera in cast(Sequence[ImageEncoder], self.cameras):
            camera.shared_as = camera.source if shareable else None
        self.register_buffer("precision", torch.zeros(()), persistent=False)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.features(inputs, self.precision.dtype)


class ActionInput(nn.Module):
    """Scales an action in the environment's units to [..., action_size] in [-1, 1].

    A dimension whose bounds are equal gives 0.

    >>> from modularl_td3 import make_env
    >>> ActionInput(Architecture.from_env(make_env("Pendulum-v1")))(torch.tensor([1.0]))
    tensor([0.5000])
    """

    center: Tensor
    scale: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.entry = Entry("action", architecture.action_shape)
        bounds = _bounds_unless_unit(architecture)
        self.rescales = bounds is not None
        if bounds is not None:
            scale = bounds.half_range.reciprocal().nan_to_num(posinf=0)
            self.register_buffer("center", bounds.center, persistent=False)
            self.register_buffer("scale", scale, persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        action = self.entry.flatten(action)
        return (action - self.center) * self.scale if self.rescales else action


class ActionOutput(nn.Module):
    """Maps [..., action_size] numbers, through tanh, to an action in the environment's units.

    >>> from modularl_td3 import make_env
    >>> ActionOutput(Architecture.from_env(make_env("Pendulum-v1")))(torch.tensor([50.0]))
    tensor([2.])
    """

    low: Tensor
    high: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.shape = architecture.action_shape
        bounds = _bounds_unless_unit(architecture)
        self.rescales = bounds is not None
        if bounds is not None:
            self.register_buffer("low", bounds.low, persistent=False)
            self.register_buffer("high", bounds.high, persistent=False)

    def forward(self, outputs: Tensor) -> Tensor:
        action = outputs.tanh()
        if self.rescales:
            # Unlike center + half_range * action, lerp lands exactly on both ends.
            action = torch.lerp(self.low, self.high, (action + 1) / 2)
        return action if len(self.shape) == 1 else action.reshape((*action.shape[:-1], *self.shape))


def _bounds_unless_unit(architecture: Architecture) -> ActionBounds | None:
    """Most tasks act in [-1, 1], and their graphs need no rescaling."""
    low, high = architecture.action_low, architecture.action_high
    if not low:
        raise InputError(
            "this network needs continuous actions, but the architecture has none. "
            "For discrete ones use make_q_network or make_categorical_actor."
        )
    return None if (set(low), set(high)) == ({-1}, {1}) else ActionBounds(low, high)
