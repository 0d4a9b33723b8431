"""Reading of DICOM SEG files as one mask on the grid of their source scan."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import Dataset

from convformer.data.class_matching import normalize_segment_name
from convformer.data.formats.dicom.frames import describe_frames
from convformer.data.formats.dicom.geometry import compute_grid
from convformer.data.formats.dicom.headers import Attributes, read_dataset
from convformer.data.formats.dicom.ordering import arrange_frames
from convformer.data.formats.dicom.pixels import iterate_stored_values
from convformer.data.formats.dicom.seg_placement import SliceLocator
from convformer.data.formats.dicom.series import Stack
from convformer.data.formats.loading import translate_read_errors
from convformer.data.formats.slicer import merge_layers
from convformer.data.formats.volume import VolumeSource
from convformer.data.mask_values import MaskScan
from convformer.errors import InputError


class SegReferences(NamedTuple):
    """What a SEG states about its source images."""

    path: Path
    patient_id: str
    series_uids: set[str]
    instance_uids: set[str]


def read_references(path: Path) -> SegReferences | None:
    """Read the header of a SEG. Return None for any other DICOM file.

    Raises:
        InputError: If the file is unreadable.
    """
    with translate_read_errors(path):
        header = read_dataset(path)
        attributes = Attributes(path, header)
        if attributes.get_text("Modality").upper() != "SEG":
            return None
        series = header.get("ReferencedSeriesSequence", [])
        instances = [item for each in series for item in each.get("ReferencedInstanceSequence", [])]
        instances = instances or [
            *header.get("SourceImageSequence", []),
            *(
                item
                for groups in header.get("PerFrameFunctionalGroupsSequence", [])
                for item in _list_source_images(groups)
            ),
        ]
        return SegReferences(
            path,
            attributes.get_text("PatientID"),
            {Attributes(path, item).get_text("SeriesInstanceUID") for item in series},
            {Attributes(path, item).get_text("ReferencedSOPInstanceUID") for item in instances},
        )


def open_segs(paths: Sequence[Path], stack: Stack) -> MaskScan:
    """Decode the segments of all `paths` into one mask, oriented like `open_stack(stack).scan`.

    Segments are identified by their label text, because each file numbers them from 1. A segment
    that lies inside another takes precedence.

    Raises:
        InputError: If a file is unreadable or on another grid, two files have the same segment, or
            two segments overlap partly.
    """
    has_positions = any(frame.position for frame in stack.frames)
    slices = arrange_frames(stack.frames)[0] if has_positions else list(stack.frames)
    locator, shape = SliceLocator(slices), (len(slices), *slices[0].shape)
    segments: dict[str, tuple[int, str, Path]] = {}  # code, name and file, by normalized name
    layers = [np.zeros(shape, np.uint16)]  # overlapping pixels go into further layers
    layer_names: dict[tuple[int, int], str] = {}
    for path in paths:
        with translate_read_errors(path):
            for name, slice_index, region in _iterate_regions(path, locator):
                new_segment = len(segments) + 1, name, path
                code, name, first_path = segments.setdefault(
                    normalize_segment_name(name), new_segment
                )
                if first_path != path:
                    raise InputError(
                        f"{first_path} and {path} both have the segment {name!r} of one scan. "
                        "Keep one of the files."
                    )
                layer_names[_add_region(layers, slice_index, region, code), code] = name
    codes, names = layers[0], {code: name for code, name, _ in segments.values()}
    if len(layers) > 1:
        codes, names = merge_layers(paths[0], np.stack(layers), layer_names)
    pixels = codes[..., None]
    if has_positions:
        grid, volume = compute_grid(slices), pixels.transpose(2, 1, 0, 3)
        pixels = VolumeSource(paths[0], [volume], grid.affine, grid.spacing_mm).scan.pixels
    # With a spacing, the codes are never taken for the gray values of a raster image.
    return MaskScan(paths[0], pixels, (1.0, 1.0, 1.0), segment_names=names, has_labels=False)


def _add_region(layers: list[np.ndarray], slice_index: int, region: np.ndarray, code: int) -> int:
    """Write `code` into the first layer with no other code in `region`, and return its index."""
    is_free = (np.isin(layer[slice_index][region], (0, code)).all() for layer in layers)
    layer_index = next((index for index, flag in enumerate(is_free) if flag), len(layers))
    if layer_index == len(layers):
        layers.append(np.zeros_like(layers[0]))
    layers[layer_index][slice_index][region] = code
    return layer_index


def _iterate_regions(path: Path, locator: SliceLocator) -> Iterator[tuple[str, int, np.ndarray]]:
    """Yield the segment name, the slice index and the boolean pixels of each non-empty region."""
    header = read_dataset(path)
    attributes = Attributes(path, header)
    segment_names = {int(item.SegmentNumber): _get_name(item) for item in header.SegmentSequence}
    segmentation_type = attributes.get_text("SegmentationType").upper()
    threshold = 0.0
    if segmentation_type == "FRACTIONAL":
        threshold = (attributes.get_number("MaximumFractionalValue") or 255) / 2
    background = attributes.get_number("PixelPaddingValue")
    shared_groups = (header.get("SharedFunctionalGroupsSequence") or [Dataset()])[0]
    frames = describe_frames(path, header)
    for index, stored, _ in iterate_stored_values(frames):
        groups = header.PerFrameFunctionalGroupsSequence[index]
        if segmentation_type == "LABELMAP":
            numbers = np.unique(stored).tolist()
            regions = {n: stored == n for n in numbers if n not in (0, background)}
        else:
            keyword = "SegmentIdentificationSequence"
            item = (groups.get(keyword) or shared_groups[keyword].value)[0]
            regions = {int(item.ReferencedSegmentNumber): stored > threshold}
        for number, region in regions.items():
            if not region.any():
                continue
            if number not in segment_names:
                raise InputError(f"{path} does not describe its segment {number}. Export it again.")
            sources = _list_source_images(groups) or _list_source_images(shared_groups)
            yield segment_names[number], *locator.locate_region(frames[index], sources, region)


def _get_name(segment: Dataset) -> str:
    types = segment.get("SegmentedPropertyTypeCodeSequence") or [Dataset()]
    name = segment.get("SegmentLabel") or types[0].get("CodeMeaning")
    return str(name or f"Segment_{segment.SegmentNumber}").strip()


def _list_source_images(groups: Dataset) -> list[Dataset]:
    derivations = groups.get("DerivationImageSequence", [])
    return [item for each in derivations for item in each.get("SourceImageSequence", [])]
