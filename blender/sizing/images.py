"""How many tokens an image adds to a sequence."""

import math

from blender.sizing.config import Config
from storage.errors import UserError

_MARKERS = 2
_GEMMA3_PATCHES = 256


def image_tokens(config: Config, size: tuple[int, int] | None) -> int:
    """One per merged patch, and the two that open and close it. `size` is in pixels, as the encoder gets them."""
    family = config.values.get("model_type")
    if family == "gemma3":
        patches = config.optional("mm_tokens_per_image") or _GEMMA3_PATCHES
        if size:
            raise UserError(f"--image-size does not apply: this model pools every image to {patches} tokens.")
        return patches + _MARKERS
    vision = config.section("vision_config")
    if vision is None:
        raise UserError("--images was given, but the config has no vision_config.")
    # Other projectors pool in ways of their own, so a missing merge size is not taken for 1.
    merge = 1 if family == "llava" else config.optional("spatial_merge_size") or vision.number("spatial_merge_size")
    side = vision.number("patch_size") * merge
    if size is None:
        native = vision.optional("image_size")
        if native is None:
            raise UserError("This model takes images of any size, so --images needs --image-size.")
        size = native, native
    return math.ceil(size[0] / side) * math.ceil(size[1] / side) + _MARKERS
