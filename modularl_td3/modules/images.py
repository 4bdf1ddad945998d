"""Camera images: which entries count as one, and the encoder that actor and critics share."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from modularl_td3.errors import InputError
from modularl_td3.modules.entries import Entry

SMALLEST_IMAGE = 16
LARGEST_FEATURE_MAP = 10  # convolutions halve an image until its shorter side is at most this


class Geometry(NamedTuple):
    """An image's shape as four numbers. Either `planes` or `colours` holds its channels."""

    planes: int
    height: int
    width: int
    colours: int

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "Geometry":
        """The channels come last unless the other end is shorter, as in [3, 64, 64]."""
        if len(shape) < 3 or shape[-1] > shape[-3]:
            shape = (*shape, 1)
        return cls(math.prod(shape[:-3]), *shape[-3:])


def is_image(entry: Entry) -> bool:
    if entry.dtype != "uint8" or len(entry.shape) < 2:
        return False
    _, height, width, _ = Geometry.of(entry.shape)
    return min(height, width) >= SMALLEST_IMAGE


def checked_pixels(image: Entry, pixels: Tensor | None) -> Tensor:
    """Floats from 0 to 1, as TorchRL's `ToTensorImage` gives, would pass for a black image."""
    pixels = image.check(pixels)
    if pixels.dtype != torch.uint8:
        raise InputError(
            f"{image.key!r} is {pixels.dtype}, but an image must be uint8, from 0 to 255."
        )
    return pixels


class ImageEncoder(nn.Module):
    """Turns `source`, an image or a stack of its frames, into [..., size] features within ±1.

    >>> image = Entry("camera", (32, 32, 3), "uint8")
    >>> encoder = ImageEncoder(image, image, channels=8, size=20)
    >>> encoder(torch.zeros(5, 32, 32, 3, dtype=torch.uint8)).shape
    torch.Size([5, 20])
    """

    def __init__(
        self,
        image: Entry,
        source: Entry,
        *,
        channels: int,
        size: int,
        low: int = 0,
        high: int = 255,
    ) -> None:
        super().__init__()
        self.source, self.size = source, size
        self.span = max(high - low, 1)
        self.middle = 0.5 + low / self.span
        self.shared_as: Entry | None = source  # see `share_encoders`
        _, height, width, colours = Geometry.of(image.shape)
        planes = math.prod(source.shape) // (height * width * colours)
        self.geometry = Geometry(planes, height, width, colours)
        self.convolutions = nn.ModuleList()
        inputs = planes * colours
        while min(height, width) > LARGEST_FEATURE_MAP:
            self.convolutions.append(nn.Conv2d(inputs, channels, kernel_size=3, stride=2))
            inputs, height, width = channels, (height - 1) // 2, (width - 1) // 2
        self.linear = nn.Linear(channels * height * width, size)
        self.norm = nn.LayerNorm(size)

    def forward(self, pixels: Tensor) -> Tensor:
        batch = checked_pixels(self.source, pixels).shape[: -len(self.source.shape)]
        # In memory the channels come last, which convolutions are quickest on.
        pixels = pixels.reshape(-1, *self.geometry).permute(0, 2, 3, 1, 4).flatten(3).contiguous()
        hidden = (pixels.to(self.linear.weight.dtype) / self.span - self.middle).permute(0, 3, 1, 2)
        for convolution in self.convolutions:
            hidden = convolution(hidden).relu()
        features = self.norm(self.linear(hidden.permute(0, 2, 3, 1).flatten(1))).tanh()
        return features.reshape(*batch, self.size)


def share_encoders(actor: nn.Module, *critics: nn.Module) -> bool:
    """Give all networks that see an image the same encoder for it, and likewise one memory.

    Return whether the actor now shares one with a critic. Call it before building the loss, and
    build that with `shared_learns_from="critics"`.

    >>> import modularl_td3 as td3
    >>> camera = td3.Architecture(
    ...     observations=(Entry("camera", (32, 32, 3), "uint8"),),
    ...     action_shape=(1,),
    ...     action_low=(-1,),
    ...     action_high=(1,),
    ... )
    >>> share_encoders(td3.make_actor(camera), td3.make_critic(camera), td3.make_critic(camera))
    True
    """
    encoders: dict[object, nn.Module] = {}
    for parent in [layer for network in (actor, *critics) for layer in network.modules()]:
        for name, child in parent.named_children():
            if (role := vars(child).get("shared_as")) is not None:
                setattr(parent, name, encoders.setdefault(role, child))
    in_critics = {layer for critic in critics for layer in critic.modules()}
    return bool(set(encoders.values()) & set(actor.modules()) & in_critics)
