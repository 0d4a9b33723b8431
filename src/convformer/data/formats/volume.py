"""Reorientation of volumes to the standard orientation, and of masks back to the file's."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from convformer.data.scan import Scan, Source, format_shape, round_spacing
from convformer.errors import InputError

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # its own inverse
# An axis whose spacing exceeds both others by this factor is the slice axis.
ANISOTROPY_THRESHOLD = 1.2


class VolumeSource(Source):
    """A source with physical geometry, whose frames are reoriented by flips and transposition.

    In the standard orientation, indices increase towards left, posterior and superior (LPS), as in
    ACDC, and the axes are ordered slice, row, column.

    Args:
        path: The source file or directory, for error messages.
        frames: One (i, j, k, channels) array per time frame, in the file's orientation.
        affine: The 4×4 matrix from (i, j, k, 1) to RAS coordinates in mm.
        spacing_mm: The spacing along i, j and k.
        has_orientation: False if `affine` is a default, because the header has no orientation.
        alternative_affines: What other libraries read in place of `affine`. See `Scan`.

    Raises:
        InputError: If the spacing is not positive and finite, or the affine is singular.
    """

    def __init__(
        self,
        path: Path,
        frames: Sequence[np.ndarray],
        affine: np.ndarray,
        spacing_mm: Sequence[float],
        has_orientation: bool = True,
        alternative_affines: Sequence[np.ndarray] = (),
    ) -> None:
        from nibabel.orientations import io_orientation  # slow to import; see `align_to_grid`

        spacing, shape = np.array(spacing_mm, float), frames[0].shape[:3]
        if not (np.isfinite(spacing).all() and (spacing > 0).all()):
            raise InputError(
                f"{path} has a spacing of {format_shape(spacing_mm)} mm. Repair its header."
            )
        if not is_invertible(affine):
            raise InputError(f"{path} has a degenerate orientation matrix. Repair its header.")
        anatomical_axes, directions = io_orientation(LPS_TO_RAS @ affine).T
        order = [int(axis) for axis in np.argsort(-anatomical_axes)]
        coarsest_axis = int(spacing.argmax())
        if shape.count(1) == 1:
            slice_axis = shape.index(1)
        else:
            is_anisotropic = spacing[coarsest_axis] > ANISOTROPY_THRESHOLD * np.median(spacing)
            slice_axis = coarsest_axis if is_anisotropic else order[0]
        self._axis_order = [slice_axis, *(axis for axis in order if axis != slice_axis)]
        self._flipped_axes = tuple(axis for axis in range(3) if directions[axis] < 0)

        to_file_indices = np.eye(4)
        for axis in self._flipped_axes:
            to_file_indices[axis, [axis, 3]] = -1, shape[axis] - 1
        to_file_indices = to_file_indices[:, [*self._axis_order, 3]]
        standard_alternatives = tuple(
            alternative @ to_file_indices
            for alternative in alternative_affines
            if is_invertible(alternative)
            and not np.allclose(alternative, affine, atol=1e-3 * spacing.min())
        )
        self.frames = [
            Scan(
                path,
                np.flip(frame, self._flipped_axes).transpose(*self._axis_order, 3),
                round_spacing(spacing[self._axis_order]),
                affine @ to_file_indices,
                has_orientation=has_orientation,
                alternative_affines=standard_alternatives,
            )
            for frame in frames
        ]

    def restore_orientation(self, array: np.ndarray) -> np.ndarray:
        """Convert (slices, rows, columns) to the file's (i, j, k)."""
        return np.flip(array.transpose(np.argsort(self._axis_order)), self._flipped_axes)


def is_invertible(affine: np.ndarray) -> bool:
    """Whether a 4×4 affine is finite and has three independent axes."""
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def compute_unit_normal(first_axis: np.ndarray, second_axis: np.ndarray) -> np.ndarray:
    """Return the third axis of a 2D image's grid; zero if the two axes are parallel."""
    normal = np.cross(first_axis, second_axis)
    return normal / (np.linalg.norm(normal) or 1)
