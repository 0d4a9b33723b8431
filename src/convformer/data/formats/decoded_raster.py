"""The samples of a raster file, and their interpretation as an image or as a mask."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from convformer.data.blocks import find_nonzero_values
from convformer.data.colours import MIN_VISIBLE_VALUE, extract_blurred_colour, is_grayscale
from convformer.data.edges import MAX_THIN_LABEL_COUNT, find_solid_values, is_blur_ramp
from convformer.errors import InputError

_WHITE_LEVELS = (1, 255, 4095, 65535)


@dataclass(frozen=True)
class DecodedRaster:
    """The samples of a file in their stored orientation, with 0 as black.

    Attributes:
        pixels: (planes, rows, columns, channels), without alpha. Planes are ordered by time frame,
            then by slice.
        alpha: (planes, rows, columns), if the file has transparency outside a palette.
        palette: The (N, 4) uint8 RGBA colours that `pixels` index, if there are any.
        orientation: The EXIF orientation, from 1 to 8.
        frame_count: The number of time frames.
        is_lossy: Whether the file has JPEG compression.
    """

    pixels: np.ndarray
    alpha: np.ndarray | None = None
    palette: np.ndarray | None = None
    orientation: int = 1
    frame_count: int = 1
    is_lossy: bool = False


def render_image(raster: DecodedRaster) -> np.ndarray:
    """Return the pixels of an image, with RGB values that fill the range of their dtype."""
    pixels = raster.pixels
    if raster.palette is not None:
        return raster.palette[:, :3][pixels[..., 0]]
    is_float = pixels.dtype.kind == "f"
    # Grayscale images need no scaling, because they are normalized by their percentiles.
    if pixels.shape[3] != 3 or not (is_float or pixels.dtype == np.uint16) or is_grayscale(pixels):
        return pixels
    max_value = float(pixels.max(where=np.isfinite(pixels), initial=0))
    if is_float:  # filtering can overshoot the white level
        white_level = next((level for level in _WHITE_LEVELS if max_value <= 2 * level), 1)
        return pixels / np.float32(max(white_level, max_value))
    # Cameras store 12-bit samples in 16-bit files without scaling them.
    white_level = next(level for level in _WHITE_LEVELS[1:] if max_value <= level)
    return np.linspace(0, 65535, white_level + 1).round().astype(np.uint16)[pixels]


def render_mask(path: Path, raster: DecodedRaster) -> DecodedRaster:
    """Make transparent pixels black, and keep the palette only if its indices can be labels.

    Raises:
        InputError: If black is painted beside other colours on a transparent layer.
    """
    if raster.palette is not None:
        indices = raster.pixels[..., 0]
        if _is_label_palette(raster.palette, indices):
            return replace(raster, palette=raster.palette * (raster.palette[:, 3:] > 0))
        rgba = raster.palette[indices]
        raster = replace(raster, pixels=rgba[..., :3], alpha=rgba[..., 3], palette=None)
    if raster.alpha is None:
        return raster
    return replace(raster, pixels=_remove_alpha(path, raster.pixels, raster.alpha), alpha=None)


def _is_label_palette(palette: np.ndarray, indices: np.ndarray) -> bool:
    """Whether index 0 is the background and the others are labels, not a quantizer's choice."""
    entries = palette[find_nonzero_values(indices)]
    colours, alphas = entries[:, :3], entries[:, 3]
    is_black = ~palette[:, :3].any(1) | (palette[:, 3] == 0)
    if not alphas.all() or len(set(alphas)) > MAX_THIN_LABEL_COUNT:
        return False
    if not is_black[0]:
        has_label_colours = not is_black[1:].all() and not is_grayscale(palette[:, :3])
        return has_label_colours and bool(colours.any(1).all())
    if is_grayscale(colours) and colours.all() and colours.max(initial=0) < MIN_VISIBLE_VALUE:
        return len(np.unique(colours)) < len(colours)  # otherwise the gray values are the labels
    if len(np.unique(colours, axis=0)) < len(np.unique(entries, axis=0)):
        return False  # one colour at several opacities
    is_ramp = is_blur_ramp(np.unique(colours.max(1)))
    return not (is_ramp and extract_blurred_colour(palette[:, :3][indices], is_lossy=False))


def _remove_alpha(path: Path, pixels: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Keep the pixels with more than half the opacity of the faintest painted region."""
    opacities = find_nonzero_values(alpha)
    threshold = 0
    if is_blur_ramp(opacities):
        solid_opacities = find_solid_values(alpha)
        # The tail of a soft brush is locally constant too.
        solid_opacities = solid_opacities[solid_opacities >= opacities[-1] / 8]
        threshold = solid_opacities.min(initial=opacities[-1]) / 2
    is_painted = alpha > threshold
    pixels = pixels * is_painted[..., None]
    painted_count, coloured_count = np.count_nonzero(is_painted), np.count_nonzero(pixels.any(-1))
    transparent_count = is_painted.size - painted_count
    if transparent_count and not coloured_count:  # black paint is the foreground
        return is_painted.view(np.uint8)[..., None] * np.uint8(255)
    if 0 < painted_count - coloured_count < transparent_count:
        raise InputError(
            f"{path} has black paint beside other colours on a transparent background, so black "
            "may be a class or the background. Erase it, or paint it in another colour."
        )
    return pixels
