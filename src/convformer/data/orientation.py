"""The in-plane orientation in which a model sees slices: that of a radiologist's display."""

from typing import NamedTuple

import numpy as np

from convformer.data.scan import Scan

# Directions in RAS coordinates.
_LEFT, _POSTERIOR, _INFERIOR = -np.eye(3)
# Slices within about 30° of the axial plane, as from a tilted gantry, are displayed as axial.
MIN_AXIAL_COSINE = 0.85


class SliceTransform(NamedTuple):
    """A transposition of rows and columns, followed by flips. The default is the identity."""

    transpose: bool = False
    flipped_axes: tuple[int, ...] = ()

    def apply_forward(self, array: np.ndarray) -> np.ndarray:
        """Return a transformed view of (slices, rows, columns, ...)."""
        return np.flip(array.swapaxes(1, 2) if self.transpose else array, self.flipped_axes)

    def apply_inverse(self, array: np.ndarray) -> np.ndarray:
        """Undo `apply_forward`."""
        array = np.flip(array, self.flipped_axes)
        return array.swapaxes(1, 2) if self.transpose else array


def find_display_transform(scan: Scan) -> SliceTransform:
    """Return the transform that shows the scan's slices as a viewer does.

    Axial slices have the patient's front at the top, as they already do in `scan`. All others have
    the head at the top, and columns that run towards the patient's left and back. Data without a
    true orientation, such as ACDC, is stored as displayed, so it agrees with scans that have one.
    """
    if scan.affine is None or not scan.has_orientation:
        return SliceTransform()
    axes = scan.affine[:3, 1:3].T
    down, right = axes / np.linalg.norm(axes, axis=1, keepdims=True)
    if abs(np.cross(down, right) @ _INFERIOR) > MIN_AXIAL_COSINE:
        return SliceTransform()
    transpose = bool(abs(right @ _INFERIOR) > abs(down @ _INFERIOR))
    if transpose:
        down, right = right, down
    # Comparing with the horizontal in-plane direction makes the handedness independent of `right`.
    horizontal = np.cross(np.cross(down, right), _INFERIOR)
    horizontal *= np.copysign(1, horizontal @ (_LEFT + _POSTERIOR))
    cosines = {1: down @ _INFERIOR, 2: right @ horizontal}
    return SliceTransform(transpose, tuple(axis for axis, cos in cosines.items() if cos < 0))
