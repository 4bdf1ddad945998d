"""How a network reads observations."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.entries import dotted, joined
from modularl_td3.modules.history import HistoryEncoder
from modularl_td3.modules.images import ImageEncoder
from modularl_td3.modules.normalizer import RunningNormalizer


class ObservationEncoder(nn.Module):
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


class ObservationInput(ObservationEncoder):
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
