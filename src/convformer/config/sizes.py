"""The image and patch sizes that the built-in backbones accept, checked without importing torch."""

from collections.abc import Mapping
from typing import Any

from convformer.errors import InputError


def check_image_size(image_size: int, divisor: int) -> None:
    """Raise `InputError`, with the nearest valid size, unless `divisor` divides `image_size`."""
    if image_size % divisor or image_size < divisor:
        nearest_valid_size = max(1, round(image_size / divisor)) * divisor
        raise InputError(
            f"scale.image_size={image_size} must be a multiple of {divisor} for this backbone. "
            f"Try scale.image_size={nearest_valid_size}."
        )


def check_model_sizes(backbone: Mapping[str, Any], image_size: int, uses_pooling: bool) -> None:
    """Raise `InputError` for the sizes that a built-in backbone's constructor would refuse.

    Args:
        backbone: The backbone's validated settings.
        image_size: The side of the square input, in pixels.
        uses_pooling: Whether the fix tokenizes by repeated 2×2 pooling.
    """
    if uses_pooling and (patch_size := backbone.get("patch_size", 1)).bit_count() != 1:
        raise InputError(
            f"backbone.patch_size must be a power of two with ConvFormer's pooling module, "
            f"not {patch_size}."
        )
    check_image_size(image_size, _compute_size_divisor(backbone))


def _compute_size_divisor(backbone: Mapping[str, Any]) -> int:
    match backbone["name"]:
        case "setr":
            return backbone["patch_size"]
        case "transunet" | "transfuse" | "fatnet":
            return 16
        case "patcher":
            return backbone["window"] * 2 ** (len(backbone["dims"]) - 1)
        case "hourglass":
            return 2 ** (len(backbone["widths"]) + 1)
        case "unet":
            return 2 ** (len(backbone["widths"]) - 1)
    return 1
