"""Refuses the settings for images where they would have no effect."""

from modularl_td3.errors import InputError
from modularl_td3.modules.architecture import Architecture
from modularl_td3.modules.images import SMALLEST_IMAGE
from modularl_td3.recipes.base import Recipe

IMAGE_SETTINGS = ("frame_stack", "encoder_channels", "encoder_size", "image_shift")


def refuse_unused_image_settings(recipe: Recipe, architecture: Architecture) -> None:
    defaults = type(recipe)
    given = [n for n in IMAGE_SETTINGS if getattr(recipe, n, None) != getattr(defaults, n, None)]
    if given and architecture.flat_images:
        raise InputError(f"{given[0]} has no effect with flat_images. Leave one of them out.")
    if given and not architecture.all_images:
        raise InputError(
            f"{given[0]} has no effect, as the networks observe no image: a uint8 entry of at "
            f"least {SMALLEST_IMAGE}×{SMALLEST_IMAGE} pixels. Leave it out."
        )
    if "frame_stack" in given and architecture.history:
        raise InputError(
            "frame_stack has no effect with a history, which is the number of frames too. "
            "Leave one of them out."
        )
