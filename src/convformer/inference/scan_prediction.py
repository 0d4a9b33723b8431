"""The result of predicting one frame of a scan."""

from typing import NamedTuple

import numpy as np


class ScanPrediction(NamedTuple):
    """A mask and, if they were requested, its probabilities.

    Attributes:
        mask: uint8 class indices on the scan's grid, (slices, rows, columns).
        probabilities: For each slice, float32 (rows, columns, classes) on the resampled grid.
    """

    mask: np.ndarray
    probabilities: list[np.ndarray]
