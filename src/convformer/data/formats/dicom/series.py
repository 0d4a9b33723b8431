"""Assembly of DICOM frames into stacks, each of which is one scan. No pixels are decoded."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydicom.uid import UID

from convformer.data.formats.dicom.frames import Frame
from convformer.data.formats.dicom.geometry import (
    compute_grid,
    group_by_position,
    has_same_orientation,
    has_same_pixel_grid,
)

log = logging.getLogger(__name__)
Item = TypeVar("Item")

MIN_STACK_SLICE_COUNT = 3  # fewer positions are evenly spaced by coincidence
_MAX_LOCALIZER_COSINE = 0.9  # between the normals of an unmarked localizer and its stack
_TOMOGRAPHIC_MODALITIES = ("CT", "MR", "PT")


@dataclass(frozen=True)
class Stack:
    """The frames of one scan: a volume, a cine, a 2D image or a loop.

    Attributes:
        directory: The resolved directory that holds the files, directly or in subdirectories.
        frames: In no particular order, and possibly with duplicates.
        qualifiers: Distinguish the stacks of one series, such as its echoes.
    """

    directory: Path
    frames: tuple[Frame, ...]
    qualifiers: tuple[str, ...] = ()

    @property
    def files(self) -> tuple[Path, ...]:
        """The distinct files of the frames."""
        return tuple(dict.fromkeys(frame.path for frame in self.frames))

    @property
    def identifier(self) -> str:
        """The series UID, or else its number, followed by the qualifiers. It has no slash."""
        series = min(frame.series for frame in self.frames)
        parts = series.uid or f"number {series.number}", *self.qualifiers
        return " ".join(parts).replace("/", "_")

    @property
    def is_self_contained(self) -> bool:
        """Whether the scan is one file that is not a single slice of a volume."""
        first = self.frames[0]
        return len(self.files) == 1 and (first.position is None or first.frame_count > 1)


def assemble_stacks(frames_by_directory: dict[Path, list[Frame]]) -> list[Stack]:
    """Group frames into scans, by series, orientation and contrast.

    Args:
        frames_by_directory: The frames of the files in each resolved directory.
    """
    stacks = [
        stack
        for directory, frames in frames_by_directory.items()
        for series_frames in _group_by_series(frames)
        for stack in _split_series(directory, series_frames)
    ]
    return _join_single_slices(stacks)


def _group_by(items: Iterable[Item], get_key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return list(groups.values())


def _group_by_match(
    items: Iterable[Item], is_match: Callable[[Item, Item], bool]
) -> list[list[Item]]:
    """Put each item into the first group whose first item it matches, for inexact comparisons."""
    groups: list[list[Item]] = []
    for item in items:
        if group := next((group for group in groups if is_match(group[0], item)), None):
            group.append(item)
        else:
            groups.append([item])
    return groups


def _group_by_series(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Group by UID, and by the whole `SeriesKey` where the UID is blank or shared by scans."""
    groups = []
    for same_uid in _group_by(frames, lambda frame: frame.series.uid):
        parts = _group_by(same_uid, lambda frame: frame.series)
        is_shared = sum(len(part) > 1 for part in parts) > 1
        groups += parts if is_shared or not same_uid[0].series.uid else [same_uid]
    return groups


def _split_series(directory: Path, frames: Sequence[Frame]) -> list[Stack]:
    groups = _remove_localizers(_group_by_match(frames, has_same_orientation))
    stacks = []
    volumes = [group for group in groups if group[0].position]
    for group in groups:
        if group[0].position:
            normal = "_".join(f"{round(100 * cosine)}" for cosine in group[0].normal)
            qualifiers = (f"normal_{normal}",) if len(volumes) > 1 else ()
            stacks += _split_by_contrast(Stack(directory, tuple(group), qualifiers))
        elif all(map(_is_slice, group)):  # `open_stack` reports the missing positions
            stacks.append(Stack(directory, tuple(group)))
        else:
            files = _group_by(group, lambda frame: frame.path)
            stacks += [Stack(directory, tuple(file_frames)) for file_frames in files]
    return stacks


def _is_slice(frame: Frame) -> bool:
    """Whether the frame is a CT, MR or PET slice, as opposed to a localizer or a screen capture."""
    is_capture = "Secondary Capture" in UID(frame.sop_class_uid).name
    return frame.series.modality in _TOMOGRAPHIC_MODALITIES and not (
        is_capture or frame.is_localizer
    )


def _remove_localizers(groups: list[list[Frame]]) -> list[list[Frame]]:
    """Drop the localizers that accompany a volume, given the series' frames by orientation.

    Slices with a missing or slightly different orientation join the volume, so that `open_stack`
    reports them instead of reading the volume with a gap.
    """
    unmarked = [[frame for frame in group if not frame.is_localizer] for group in groups]
    volume = max((group for group in unmarked if group and group[0].position), key=len, default=[])
    if not volume:
        return groups
    kept_groups = [volume]
    for group in unmarked:
        if not group or group is volume:
            continue
        first = group[0]
        if first.position is None:
            volume += [frame for frame in group if _is_slice(frame)]
        elif len(group) > 1 or len(volume) == 1:
            kept_groups.append(group)
        elif abs(first.normal @ volume[0].normal) > _MAX_LOCALIZER_COSINE:
            volume.append(first)
    kept_frames = {frame for group in kept_groups for frame in group}
    for frame in (frame for group in groups for frame in group if frame not in kept_frames):
        log.info("Skipping %s, a localizer or a screen capture in a series of slices.", frame)
    return kept_groups


def _split_by_contrast(stack: Stack, part_index: int = 0) -> list[Stack]:
    """Split by each part of `Frame.contrast` that differs between frames at one position."""
    if part_index == len(stack.frames[0].contrast) or not all(f.position for f in stack.frames):
        return [stack]

    def get_part(frame: Frame) -> str:
        return frame.contrast[part_index]

    stacks = [stack]
    if any(len(set(map(get_part, frames))) > 1 for frames in group_by_position(stack.frames)):
        stacks = [
            Stack(stack.directory, tuple(frames), (*stack.qualifiers, get_part(frames[0])))
            for frames in _group_by(stack.frames, get_part)
        ]
    return [result for part in stacks for result in _split_by_contrast(part, part_index + 1)]


def _join_single_slices(stacks: Sequence[Stack]) -> list[Stack]:
    """Join the stacks of one position each that together form an evenly spaced volume.

    Scanners export a short-axis cine as one series for each slice, and some de-identification
    tools give each file its own SeriesInstanceUID.
    """
    results: list[Stack] = []
    candidates: list[Stack] = []
    for stack in stacks:
        has_positions = all(frame.position for frame in stack.frames)
        is_single_slice = has_positions and len(group_by_position(stack.frames)) == 1
        (candidates if is_single_slice else results).append(stack)
    for related in _group_by(candidates, _get_join_key):
        for group in _group_by_match(related, _has_same_plane_geometry):
            slices = group_by_position([stack.frames[0] for stack in group])
            is_volume = len(slices) == len(group) >= MIN_STACK_SLICE_COUNT
            phase_counts = {len({frame.time_order for frame in stack.frames}) for stack in group}
            is_volume = is_volume and len(phase_counts) == 1
            if is_volume and compute_grid([frames[0] for frames in slices]).is_regular:
                directory = group[0].directory
                if any(stack.directory != directory for stack in group):
                    directory = directory.parent
                joined_frames = tuple(frame for stack in group for frame in stack.frames)
                results.append(Stack(directory, joined_frames, group[0].qualifiers))
            else:
                results += group
    return results


def _get_join_key(stack: Stack) -> Hashable:
    """Cine slices may be in sibling directories; other slices share a directory and a number."""
    first = stack.frames[0]
    is_cine = len(stack.frames) > 1
    scope = stack.directory.parent if is_cine else (stack.directory, first.series.number)
    return scope, first.series.patient_id, first.series.modality, stack.qualifiers


def _has_same_plane_geometry(stack: Stack, other: Stack) -> bool:
    frames = stack.frames[0], other.frames[0]
    return has_same_orientation(*frames) and has_same_pixel_grid(*frames)
