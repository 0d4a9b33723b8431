"""Recognition of binary masks whose edges are blurred by anti-aliasing or lossy compression.

Blur produces intermediate values only along edges. A constant region of them is another label.
"""

import cv2
import numpy as np

from convformer.data.blocks import find_nonzero_values

MAX_THIN_LABEL_COUNT = 4  # up to this many lossless values are labels, however thin their regions


def find_foreground_level(
    intensity: np.ndarray, values: np.ndarray, is_lossy: bool
) -> float | None:
    """Return the foreground value of a blurred binary mask, or None for any other mask.

    Args:
        intensity: (slices, rows, columns).
        values: Its distinct nonzero values in ascending order; not empty.
        is_lossy: Whether the file's compression adds noise to constant regions.
    """
    max_value = float(values[-1])
    white_level = 1 if max_value <= 1 else 255 if max_value <= 255 else 65535
    if values[0] < 0 or max_value < white_level / 8 or not (is_lossy or is_blur_ramp(values)):
        return None
    level = _find_gray_level(intensity, max_value, white_level, is_lossy) or white_level
    if max_value < level / 2:
        return None
    noise = level / 8 if is_lossy else 0
    foreground_minimum = min(max_value - noise, level * 7 / 8)
    for plane in intensity:
        is_other = (plane > noise) & ((plane < foreground_minimum) | (plane > level * 9 / 8))
        if is_other.any() and find_constant_regions(plane, is_lossy, noise / 4)[is_other].any():
            return None
    return level


def is_blur_ramp(values: np.ndarray) -> bool:
    """Whether distinct nonzero values are too many for thin labels, or those of 2×2 averaging."""
    if len(values) == MAX_THIN_LABEL_COUNT:
        return np.allclose(values, [63.75, 127.5, 191.25, 255], atol=1)
    return len(values) > MAX_THIN_LABEL_COUNT


def find_constant_regions(
    plane: np.ndarray, is_lossy: bool = False, tolerance: float = 0
) -> np.ndarray:
    """Mark the pixels whose 3×3 neighbourhood (5×5 if lossy) varies by at most `tolerance`."""
    kernel = np.ones((5, 5) if is_lossy else (3, 3), np.uint8)
    return cv2.morphologyEx(plane.astype(np.float32), cv2.MORPH_GRADIENT, kernel) <= tolerance


def find_solid_values(array: np.ndarray) -> np.ndarray:
    """Return the nonzero values of (slices, rows, columns) that fill a 3×3 square, ascending."""
    values = [find_nonzero_values((plane * find_constant_regions(plane))[None]) for plane in array]
    return np.unique(np.concatenate(values))


def _find_gray_level(
    intensity: np.ndarray, max_value: float, white_level: int, is_lossy: bool
) -> float | None:
    """Return the value of most of the foreground, if it is constant and darker than white."""
    if white_level == 1:  # probabilities
        return None
    foreground = intensity[intensity > max_value / 2]
    level = float(np.median(foreground))
    if level >= white_level * 7 / 8:
        return None
    # A small region has few constant pixels, but this one is too dark to be blurred white.
    if max_value < white_level * 2 / 3 and (is_lossy or max_value in find_solid_values(intensity)):
        return level if is_lossy else max_value
    tolerance = white_level / 16 if is_lossy else 0
    is_level = (intensity >= level - tolerance) & (intensity <= level + tolerance)
    is_dominant = 2 * np.count_nonzero(is_level) >= foreground.size
    return level if is_dominant and find_solid_values(is_level).size else None
