"""Search for the fixed-size crop that contains the whole predicted foreground."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convformer.data.preprocess import Corner, Preprocessing, compute_argmax

MAX_RECENTER_COUNT = 3


class _CropPrediction(NamedTuple):
    probabilities: np.ndarray  # (slices, size, size, classes)
    foreground_counts: np.ndarray  # (size, size): the number of slices with foreground
    corner: Corner


def search_crop(
    predict_slices: Callable[[np.ndarray], np.ndarray],
    image: np.ndarray,
    preprocessing: Preprocessing,
) -> tuple[np.ndarray, Corner]:
    """Predict on the crop of `image` that contains the foreground.

    The first crop is central. If its mask is empty, the crop with the most foreground is selected
    from a grid with at least 50% overlap. While the mask touches a crop edge that lies inside the
    image, the crop is centred on the mask's centroid, at most `MAX_RECENTER_COUNT` times.

    Args:
        predict_slices: Maps (slices, size, size, channels) to (slices, size, size, classes).
        image: A resampled scan, (slices, rows, columns, channels).
        preprocessing: Defines the crop size.

    Returns:
        The probabilities in the final crop, and that crop's top-left corner.
    """
    size = preprocessing.size
    max_offsets = [length - size for length in image.shape[1:3]]

    def predict_crop(corner: Corner) -> _CropPrediction:
        probabilities = predict_slices(preprocessing.crop(image, corner))
        foreground = compute_argmax(np.moveaxis(probabilities, -1, 0)) > 0
        return _CropPrediction(probabilities, foreground.sum(0), corner)

    crop = predict_crop(preprocessing.get_center_corner(image.shape))
    if max(max_offsets) <= 0:
        return crop.probabilities, crop.corner
    if not crop.foreground_counts.any():
        corners = _list_grid_corners(crop.corner, max_offsets, size)
        crop = max(map(predict_crop, corners), key=lambda item: int(item.foreground_counts.sum()))
    for _ in range(MAX_RECENTER_COUNT):
        corner = _compute_recentered_corner(crop, max_offsets)
        if corner == crop.corner:
            break
        candidate = predict_crop(corner)
        if not candidate.foreground_counts.any():
            break
        crop = candidate
    return crop.probabilities, crop.corner


def _list_grid_corners(center_corner: Corner, max_offsets: list[int], size: int) -> list[Corner]:
    """List crops that tile the image. An axis that fits in one crop keeps its central offset."""
    axis_offsets = [
        np.linspace(0, max_offset, math.ceil(2 * max_offset / size) + 1).astype(int)
        if max_offset > 0
        else [center_offset]
        for max_offset, center_offset in zip(max_offsets, center_corner, strict=True)
    ]
    return [(int(top), int(left)) for top, left in itertools.product(*axis_offsets)]


def _compute_recentered_corner(crop: _CropPrediction, max_offsets: list[int]) -> Corner:
    """Centre the crop on its foreground if it truncates the foreground; otherwise keep it."""
    profiles = (crop.foreground_counts.sum(1), crop.foreground_counts.sum(0))
    is_truncated = any(
        (profile[0] and offset > 0) or (profile[-1] and offset < max_offset)
        for profile, offset, max_offset in zip(profiles, crop.corner, max_offsets, strict=True)
    )
    corner = list(crop.corner)
    for axis, profile in enumerate(profiles):
        if is_truncated and max_offsets[axis] > 0:
            centroid = np.average(np.arange(len(profile)), weights=profile)
            shift = round(centroid - len(profile) / 2)
            corner[axis] = int(np.clip(corner[axis] + shift, 0, max_offsets[axis]))
    return corner[0], corner[1]
