"""A source for NumPy arrays."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from typing_extensions import override

from convformer.data.scan import (
    Scan,
    Source,
    check_size,
    fill_non_finite,
    format_shape,
    round_spacing,
)
from convformer.errors import InputError


class ArraySource(Source):
    """An in-memory scan, assumed to be in the standard orientation.

    Args:
        array: ([slices,] rows, columns), with a trailing channel axis if `channels` is above 1.
        channels: The model's input channel count.
        spacing_mm: One value for each spatial axis; None treats the array as a raster image.

    Raises:
        InputError: If the shape, the spacing or the values are invalid.
    """

    def __init__(
        self, array: np.ndarray, channels: int, spacing_mm: Sequence[float] | None
    ) -> None:
        pixels = array if channels > 1 else array[..., None]
        self._shape = pixels.shape[:-1]
        axis_count = len(self._shape)
        if axis_count not in (2, 3) or pixels.shape[-1] != channels or not array.size:
            raise InputError(
                f"The array has shape {format_shape(array.shape)}, expected "
                "([slices,] rows, columns"
                f"{f', {channels}' if channels > 1 else ''})."
            )
        path = Path("The array")
        pixels = pixels.reshape(-1, *pixels.shape[-3:])
        check_size(path, (*pixels.shape[1:3], len(pixels), channels))
        spacing = None if spacing_mm is None else _parse_spacing(spacing_mm, axis_count)
        self.frames = [fill_non_finite(Scan(path, pixels, spacing))]

    @override
    def restore_layout(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        return frames[0].reshape(self._shape)


def _parse_spacing(spacing_mm: Sequence[float], axis_count: int) -> tuple[float, ...]:
    """Return the spacing along (slices, rows, columns), with 1 mm for a missing slice axis."""
    try:
        steps = [float(step) for step in spacing_mm]
    except (TypeError, ValueError):
        steps = []
    if len(steps) != axis_count or not all(0 < step < np.inf for step in steps):
        raise InputError(f"spacing_mm must be {axis_count} positive numbers. Got {spacing_mm}.")
    return round_spacing([1.0, *steps][-3:])
