"""3D Slicer's segmentations (`.seg.nrrd`): named segments, layers and a cropped extent."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from convformer.data.blocks import find_nonzero_values
from convformer.data.formats.itk_headers import read_nrrd_fields
from convformer.data.formats.loading import open_file, translate_read_errors
from convformer.data.mask_values import MaskScan
from convformer.data.names import NRRD_EXTENSIONS, get_extension
from convformer.errors import InputError

_NAME_KEY = re.compile(r"Segment(\d+)_Name")
_ANY_LABEL = 0

SegmentNames = dict[tuple[int, int], str]  # (layer index, label) -> name


def open_segmentation(path: Path) -> MaskScan | None:
    """Decode a segmentation into one channel. Return None for any other file.

    Raises:
        InputError: If the file is unreadable or two segments overlap partly.
    """
    if get_extension(path) not in NRRD_EXTENSIONS or not path.is_file():
        return None
    with translate_read_errors(path):
        header = _read_key_values(path)
        if not any(key.startswith(("Segment0_", "Segmentation_")) for key in header):
            return None
        scan = open_file(path, as_mask=True).scan
        names = _parse_segment_names(header, layer_count=scan.pixels.shape[3])
    mask = MaskScan(**vars(scan))
    layers = np.moveaxis(scan.pixels, 3, 0)
    segments = {
        (layer_index, label): names.get((layer_index, label))
        or names.get((layer_index, _ANY_LABEL), f"Segment_{label}")
        for layer_index, layer in enumerate(layers)
        for label in find_nonzero_values(layer).tolist()
    }
    if len(layers) == 1:
        return replace(mask, segment_names={label: name for (_, label), name in segments.items()})
    codes, segment_names = merge_layers(path, layers, segments)
    return replace(mask, pixels=codes[..., None], segment_names=segment_names, has_labels=False)


def _read_key_values(path: Path) -> dict[str, str]:
    """Return the `key:=value` lines of an NRRD header."""
    _, line_count = read_nrrd_fields(path)
    with path.open(encoding="utf-8", errors="replace") as file:
        lines = [line.strip().partition(":=") for line in itertools.islice(file, line_count)]
    return {key: value for key, separator, value in lines if separator}


def _parse_segment_names(header: dict[str, str], layer_count: int) -> SegmentNames:
    names = {}
    for key, name in header.items():
        if match := _NAME_KEY.fullmatch(key):
            # Before Slicer 4.11, each segment had its own layer and no label field.
            default_layer = match[1] if layer_count > 1 else 0
            layer_index = int(header.get(f"Segment{match[1]}_Layer", default_layer))
            label = int(header.get(f"Segment{match[1]}_LabelValue", _ANY_LABEL))
            names[layer_index, label] = name
    return names


def merge_layers(
    path: Path, layers: np.ndarray, segments: SegmentNames
) -> tuple[np.ndarray, dict[int, str]]:
    """Give each segment name a code. A segment that lies inside another takes precedence."""

    def find_region(name: str) -> np.ndarray:
        region = np.zeros(layers.shape[1:], bool)
        for (layer_index, label), segment_name in segments.items():
            if segment_name == name:
                region |= layers[layer_index] == label
        return region

    sizes = {name: np.count_nonzero(find_region(name)) for name in dict.fromkeys(segments.values())}
    names = dict(enumerate(sorted(sizes, key=sizes.__getitem__, reverse=True), 1))
    codes = np.zeros(layers.shape[1:], np.min_scalar_type(len(names)))
    for code, name in names.items():
        region = find_region(name)
        covered_codes = codes[region]
        outer_code = int(covered_codes.max())
        is_nested = covered_codes.min() == outer_code and (
            not outer_code or covered_codes.size < sizes[names[outer_code]]
        )
        if not is_nested:
            raise InputError(
                f"The segments {names[outer_code]!r} and {name!r} of {path} are in different "
                f"layers and overlap in {np.count_nonzero(covered_codes == outer_code):,} voxels, "
                "but a voxel has one class. Subtract one from the other with Slicer's Logical "
                "operators effect."
            )
        codes[region] = code
    return codes, names
