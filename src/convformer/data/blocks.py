"""Operations on masks that process one block of rows at a time, to bound temporary arrays."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import DTypeLike

BLOCK_PIXEL_COUNT = 2**20
MAX_VALUE_COUNT = 2**16


def find_nonzero_values(array: np.ndarray) -> np.ndarray:
    """Return the distinct nonzero values of (slices, rows, columns), in ascending order.

    Beyond `MAX_VALUE_COUNT` values, only the smallest ones and the maximum are returned.
    """
    values = np.empty(0, array.dtype)
    for index in _iterate_blocks(array.shape):
        block = array[index]
        values = np.union1d(values, block[block != 0])
        values = np.delete(values, slice(MAX_VALUE_COUNT, -1))
    return values


def map_blocks(
    function: Callable[[np.ndarray], np.ndarray], array: np.ndarray, dtype: DTypeLike
) -> np.ndarray:
    """Apply a per-pixel function to (slices, rows, columns, ...), giving one value per pixel."""
    result = np.empty(array.shape[:3], dtype)
    for index in _iterate_blocks(array.shape):
        result[index] = function(array[index])
    return result


def _iterate_blocks(shape: tuple[int, ...]) -> Iterator[tuple[int, slice]]:
    row_count = max(1, BLOCK_PIXEL_COUNT // shape[2])
    for slice_index in range(shape[0]):
        for start_row in range(0, shape[1], row_count):
            yield slice_index, slice(start_row, start_row + row_count)
