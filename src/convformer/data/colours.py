"""The colours of colour-coded masks. Black is the background."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from convformer.data.blocks import find_nonzero_values, map_blocks
from convformer.data.edges import find_foreground_level, find_solid_values
from convformer.errors import InputError

Colour = tuple[int, ...]  # red, green and blue, each from 0 to 255
BLACK, WHITE = (0, 0, 0), (255, 255, 255)
MIN_VISIBLE_VALUE = 32  # darker grays look black, so they can only be labels
MAX_COLOUR_COUNT = 255
MAX_THIN_COLOUR_COUNT = 16  # colours in one file that fill no 3×3 square
# Fractions of a colour's largest component, by which the same colour may differ between files.
ROUNDING_TOLERANCE, BLUR_TOLERANCE, THIN_BLUR_TOLERANCE = 1 / 16, 1 / 8, 1 / 3
_COLOUR_PATTERN = re.compile(r"#([0-9a-f]{6})\s*$", re.IGNORECASE)
_BIT_SHIFTS = np.array([16, 8, 0], np.uint32)


class ColourCodes(NamedTuple):
    """A mask with one integer code for each colour.

    Attributes:
        codes: uint8, (slices, rows, columns); 0 for the background.
        colours: The colour of each nonzero code.
        tolerance: The relative error of `colours`; see `find_similar_colour`.
    """

    codes: np.ndarray
    colours: dict[int, Colour]
    tolerance: float


def format_colour(colour: Colour) -> str:
    """Format a colour as "#rrggbb"."""
    return f"#{bytes(colour).hex()}"


def parse_colour(class_name: str) -> Colour | None:
    """Return the colour at the end of a class name such as "liver #ff0000", if there is one."""
    match = _COLOUR_PATTERN.search(class_name)
    return tuple(bytes.fromhex(match[1])) if match else None


def is_grayscale(pixels: np.ndarray) -> bool:
    """Whether all channels, which are the last axis, are equal."""
    return all(np.array_equal(pixels[..., 0], other) for other in np.moveaxis(pixels, -1, 0)[1:])


def find_similar_colour(
    colour: Colour, candidates: Iterable[Colour], tolerance: float
) -> Colour | None:
    """Return the nearest candidate with no component further than `tolerance * max(colour)`."""
    distances = {other: np.abs(np.subtract(other, colour)).max() for other in candidates}
    nearest = min(distances, key=distances.__getitem__, default=None)
    return nearest if nearest and distances[nearest] <= tolerance * max(colour) else None


def extract_colours(path: Path, pixels: np.ndarray, is_lossy: bool) -> ColourCodes:
    """Separate the colours of a uint8 (slices, rows, columns, 3) mask that is not all black.

    Raises:
        InputError: If it has several colours with blended edges, which belong to no one class.
    """
    result = extract_blurred_colour(pixels, is_lossy)
    if result is None and not is_lossy:
        result = _extract_exact_colours(pixels)
    if result is None:
        raise InputError(
            f"{path} has several colours that blend into each other, as after anti-aliasing or "
            "JPEG compression, so their classes are ambiguous. Check that it is a mask, and export "
            "it as PNG without smoothing, resized only by nearest-neighbour interpolation."
        )
    return result


def extract_blurred_colour(pixels: np.ndarray, is_lossy: bool) -> ColourCodes | None:
    """Threshold a mask with one colour and blurred edges. Return None for any other mask."""
    intensity = pixels.max(-1)
    values = find_nonzero_values(intensity)
    level = find_foreground_level(intensity, values, is_lossy) if values.size else None
    if level is None:
        return None
    foreground = intensity > level / 2
    # JPEG stores chroma at half resolution, so only local averages have the right hue.
    smoothed = np.stack([cv2.blur(plane, (5, 5)) for plane in pixels]) if is_lossy else pixels
    samples = smoothed[foreground].astype(np.float32)
    mean = samples.mean(0, np.float64)
    direction = (mean / np.linalg.norm(mean)).astype(np.float32)
    hue_errors = np.linalg.norm(np.cross(samples, direction), axis=1)
    if hue_errors.max() > level * (0.2 if is_lossy else 0.08):
        return None
    codes = foreground.view(np.uint8)
    interior = np.stack([cv2.erode(plane, np.ones((9, 9), np.uint8)) for plane in codes]) > 0
    if interior.any():
        colour, tolerance = np.median(pixels[interior], axis=0), BLUR_TOLERANCE
    else:
        colour, tolerance = mean / mean.max() * level, THIN_BLUR_TOLERANCE
    return ColourCodes(codes, {1: tuple(map(round, colour.tolist()))}, tolerance)


def _extract_exact_colours(pixels: np.ndarray) -> ColourCodes | None:
    """Give each distinct colour a code. Return None if some colours are blends of others."""
    packed = map_blocks(lambda block: block @ (1 << _BIT_SHIFTS), pixels, np.uint32)
    values = find_nonzero_values(packed)
    if len(values) > MAX_COLOUR_COUNT:
        return None
    solid_colours = _unpack_colours(find_solid_values(packed))
    # Rounding changes the colour of translucent edge pixels by a few levels.
    colours = [
        find_similar_colour(colour, solid_colours, ROUNDING_TOLERANCE) or colour
        for colour in _unpack_colours(values)
    ]
    thin_colours = set(colours) - set(solid_colours)
    if len(thin_colours) > MAX_THIN_COLOUR_COUNT:
        return None
    if sum(_is_blend(colour, [BLACK, *solid_colours]) for colour in thin_colours) > 1:
        return None
    distinct_colours = sorted({BLACK, *colours})
    lookup = np.array([0, *map(distinct_colours.index, colours)], np.uint8)
    codes = map_blocks(lambda block: lookup[values.searchsorted(block, "right")], packed, np.uint8)
    return ColourCodes(codes, dict(enumerate(distinct_colours[1:], 1)), ROUNDING_TOLERANCE)


def _unpack_colours(values: np.ndarray) -> list[Colour]:
    return list(map(tuple, ((values[:, None] >> _BIT_SHIFTS) & 255).tolist()))


def _is_blend(colour: Colour, others: list[Colour]) -> bool:
    """Whether `colour` lies on the line segment between two of `others`, up to rounding."""
    if len(others) < 2:
        return False
    starts, ends = np.array(list(itertools.combinations(others, 2)), float).swapaxes(0, 1)
    offsets, steps = colour - starts, ends - starts
    fractions = ((offsets * steps).sum(1) / (steps**2).sum(1)).clip(0, 1)
    return bool((np.abs(offsets - fractions[:, None] * steps).max(1) <= 2).any())
