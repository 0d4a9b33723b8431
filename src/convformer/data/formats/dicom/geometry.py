"""The positions of parallel DICOM frames, and the grid that they form."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convformer.data.formats.dicom.frames import Frame
from convformer.data.formats.volume import LPS_TO_RAS

POSITION_TOLERANCE_MM = 0.05  # between frames of one slice
GRID_TOLERANCE_MM = 0.11  # admits positions that were rounded to 0.1 mm
ORIENTATION_TOLERANCE = 1e-3


def has_same_orientation(frame: Frame, other: Frame) -> bool:
    """Whether the orientations agree up to rounding, or both are missing."""
    if frame.orientation is None or other.orientation is None:
        return frame.orientation is other.orientation
    pairs = zip(frame.orientation, other.orientation, strict=True)
    return all(abs(first - second) <= ORIENTATION_TOLERANCE for first, second in pairs)


def has_same_pixel_grid(frame: Frame, other: Frame) -> bool:
    """Whether the shapes are equal and the pixel spacings agree up to rounding."""
    spacings = (frame.pixel_spacing_mm or 0, other.pixel_spacing_mm or 0)
    return frame.shape == other.shape and np.allclose(*spacings, rtol=1e-3, atol=1e-4)


def group_by_position(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Group parallel frames that have positions into slices, in order along their normal."""
    offsets_mm = np.array([frame.position for frame in frames]) @ frames[0].normal
    tolerance_mm = min(POSITION_TOLERANCE_MM, min(frames[0].pixel_spacing_mm or [1]) / 4)
    order = np.argsort(offsets_mm, kind="stable")
    starts = np.flatnonzero(np.diff(offsets_mm[order]) > tolerance_mm) + 1
    return [[frames[index] for index in sorted(indices)] for indices in np.split(order, starts)]


@dataclass(frozen=True)
class Grid:
    """The geometry of a stack of slices, with the axes (column, row, slice).

    Attributes:
        affine: The 4×4 matrix from indices to RAS coordinates in mm. Gantry tilt shears it. It is
            exact for the first and the last slice, and for all if `is_regular`.
        unsheared_affine: The same with the slice axis along the normal, as ITK reads a series.
        spacing_mm: The mean distance between neighbours along each axis.
        slice_spacings_mm: The extent of each slice along the normal.
        is_regular: Whether the slices' positions are evenly spaced on a line.
    """

    affine: np.ndarray
    unsheared_affine: np.ndarray
    spacing_mm: tuple[float, float, float]
    slice_spacings_mm: np.ndarray
    is_regular: bool


def compute_grid(slices: Sequence[Frame]) -> Grid:
    """Compute the grid of one frame for each position, in the order of `group_by_position`."""
    first = slices[0]
    normal, positions = first.normal, np.array([frame.position for frame in slices])
    slice_spacings_mm = np.array([first.thickness_mm or 1.0])
    step = normal * slice_spacings_mm
    if len(slices) > 1:
        slice_spacings_mm = np.gradient(positions @ normal)
        step = (positions[-1] - positions[0]) / (len(slices) - 1)
    step_mm = float(step @ normal)
    tolerance_mm = min(GRID_TOLERANCE_MM, step_mm / 4)

    def fits_positions(candidate_step: np.ndarray) -> bool:
        expected = positions[0] + np.arange(len(slices))[:, None] * candidate_step
        return bool(np.abs(positions - expected).max() < tolerance_mm)

    if fits_positions(normal * step_mm):  # rounded positions are not a tilt
        step = normal * step_mm
    row_mm, column_mm = first.pixel_spacing_mm or (1.0, 1.0)
    lps_affine = np.eye(4)
    lps_affine[:3, :2] = np.reshape(np.array(first.orientation), (2, 3)).T * (column_mm, row_mm)
    lps_affine[:3, 2], lps_affine[:3, 3] = step, positions[0]
    spacing_mm = (column_mm, row_mm, float(np.linalg.norm(step)))
    affine = LPS_TO_RAS @ lps_affine
    lps_affine[:3, 2] = normal * spacing_mm[2]
    return Grid(
        affine, LPS_TO_RAS @ lps_affine, spacing_mm, slice_spacings_mm, fits_positions(step)
    )
