"""The mapping of a SEG's frames to the slices and pixels of their source scan."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pydicom import Dataset

from convformer.data.formats.dicom.frames import Frame
from convformer.data.formats.dicom.geometry import compute_grid
from convformer.data.formats.dicom.headers import Attributes
from convformer.errors import InputError

_TOLERANCE = 0.25  # of a pixel within the plane, and of the slice spacing along the normal


class SliceLocator:
    """Finds the slice of a SEG frame by its position, or else by its source instance.

    Args:
        slices: One frame for each position, in order along their normal, or one 2D image.
    """

    def __init__(self, slices: Sequence[Frame]) -> None:
        self._slices = slices
        self._indices_by_source = defaultdict(list)
        for index, frame in enumerate(slices):
            self._indices_by_source[frame.sop_instance_uid, frame.index + 1].append(index)
        if slices[0].position:
            self._offsets_mm = np.array([frame.position for frame in slices]) @ slices[0].normal
            self._spacings_mm = compute_grid(slices).slice_spacings_mm

    def locate_region(
        self, frame: Frame, sources: Sequence[Dataset], region: np.ndarray
    ) -> tuple[int, np.ndarray]:
        """Return the slice index, and `region` on the pixel grid of that slice.

        Args:
            frame: The SEG's frame. It may be cropped, flipped or transposed relative to the slice.
            sources: The items of its SourceImageSequence.
            region: Its boolean pixels, of which at least one is set.

        Raises:
            InputError: If the frame's pixels do not coincide with those of one slice.
        """
        first = self._slices[0]
        has_geometry = bool(first.position and frame.position and frame.pixel_spacing_mm)
        if has_geometry and (result := self._locate_by_position(frame, region)):
            return result
        indices = [0] if len(self._slices) == 1 and not has_geometry else []
        if len(sources) == 1 and not indices:
            source = Attributes(frame.path, sources[0])
            if not has_geometry or source.get_text("SpatialLocationsPreserved") == "YES":
                frame_number = int(source.get_number("ReferencedFrameNumber")) or 1
                uid = source.get_text("ReferencedSOPInstanceUID")
                indices = self._indices_by_source[uid, frame_number]
        if len(indices) != 1 or frame.shape != first.shape:
            raise InputError(
                f"{frame} is not on the pixel grid of any slice of the series of {first.path}. "
                "Add any missing slices, or export the SEG with the geometry of that series."
            )
        return indices[0], region

    def _locate_by_position(
        self, frame: Frame, region: np.ndarray
    ) -> tuple[int, np.ndarray] | None:
        normal = self._slices[0].normal
        index = int(np.abs(self._offsets_mm - np.array(frame.position) @ normal).argmin())
        target = self._slices[index]
        # From LPS offsets to the (row, column, slice) offsets of `target`.
        axes = np.vstack([_compute_steps_mm(target), normal * self._spacings_mm[index]])
        to_indices = np.linalg.inv(axes)
        origin = (np.array(frame.position) - np.array(target.position)) @ to_indices
        steps = _compute_steps_mm(frame) @ to_indices
        integer_origin, integer_steps = np.rint(origin).astype(int), np.rint(steps).astype(int)
        corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * (np.array(frame.shape) - 1)
        error = np.abs(origin - integer_origin + corners @ (steps - integer_steps)).max()
        is_permutation = np.array_equal(integer_steps[:, :2] @ integer_steps[:, :2].T, np.eye(2))
        if error > _TOLERANCE or not is_permutation:
            return None
        points = integer_origin + np.argwhere(region) @ integer_steps
        if (points < 0).any() or (points >= (*target.shape, 1)).any():
            return None
        result = np.zeros(target.shape, bool)
        result[points[:, 0], points[:, 1]] = True
        return index, result


def _compute_steps_mm(frame: Frame) -> np.ndarray:
    """Return the LPS vectors to the next row and to the next column."""
    directions = np.array(frame.orientation).reshape(2, 3)[::-1]
    return directions * np.array(frame.pixel_spacing_mm)[:, None]
