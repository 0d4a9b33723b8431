"""The arrangement of a stack's frames by time and position, without duplicates."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from convformer.data.formats.dicom.frames import Frame
from convformer.data.formats.dicom.geometry import (
    group_by_position,
    has_same_orientation,
    has_same_pixel_grid,
)
from convformer.data.formats.dicom.pixels import iterate_stored_values
from convformer.errors import InputError


def arrange_frames(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Return the slices of each time frame, in order along their normal.

    UIDs are not used, because exports repeat them on distinct slices and renew them on copies.

    Raises:
        InputError: If the frames' geometry is missing or differs, or the frames at one position
            are neither duplicates nor time frames.
    """
    _check_geometry(frames)
    frames = sorted(frames, key=lambda frame: frame.time_order)
    slices = _remove_duplicates(group_by_position(frames))
    for slice_frames in slices:
        for earlier, later in pairwise(slice_frames):
            if earlier.time_order == later.time_order:
                raise InputError(
                    f"{earlier} and {later} are different images with the same position, time and "
                    "InstanceNumber. Remove one, or put each scan into its own directory."
                )
    shortest, longest = min(slices, key=len), max(slices, key=len)
    if len(shortest) < len(longest):
        raise InputError(
            f"{longest[0]} and {longest[-1]} are among {len(longest)} different images at one "
            f"position, but the position of {shortest[0]} has {len(shortest)}. Remove the repeated "
            "images, or export every time frame of every slice."
        )
    return [list(time_frame) for time_frame in zip(*slices, strict=True)]


def _check_geometry(frames: Sequence[Frame]) -> None:
    for frame in frames:
        if not (frame.position and frame.pixel_spacing_mm):
            missing = "ImagePositionPatient or ImageOrientationPatient"
            raise InputError(
                f"{frame} is a slice of a series, but has no valid "
                f"{'PixelSpacing' if frame.position else missing}. Export it with its geometry."
            )
        if not (has_same_orientation(frame, frames[0]) and has_same_pixel_grid(frame, frames[0])):
            raise InputError(
                f"{frame} and {frames[0]} are in one series, but differ in size, spacing or "
                "orientation. Put each scan into its own directory."
            )


def _remove_duplicates(slices: Sequence[Sequence[Frame]]) -> list[list[Frame]]:
    """Keep the first of the frames that have the same position, time and stored values."""
    candidates = []
    for frames in slices:
        counts = Counter(frame.time_key for frame in frames)
        candidates += [frame for frame in frames if counts[frame.time_key] > 1]
    digests = {
        candidates[index]: hashlib.sha256(stored.astype(float).tobytes()).digest()
        for index, stored, _ in iterate_stored_values(candidates)
    }
    unique_slices = []
    for frames in slices:
        unique_frames: dict[object, Frame] = {}
        for frame in frames:
            unique_frames.setdefault((frame.time_key, digests.get(frame)), frame)
        unique_slices.append(list(unique_frames.values()))
    return unique_slices
