"""Conversion between labels, as mask files store them, and consecutive class indices.

Class index 0 is the background. Indices 1, 2, … are the labels in ascending order.
`IGNORE_INDEX` marks the voxels of a ground truth that have no annotation.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from convformer.data.blocks import map_blocks
from convformer.data.class_inference import derive_classes
from convformer.data.class_matching import has_class_colours, match_classes
from convformer.data.colours import parse_colour
from convformer.data.mask_values import MAX_LABEL, MaskValues, decode_mask
from convformer.data.scan import Scan
from convformer.errors import InputError

Classes = dict[int, str]  # label -> name, in ascending order, without the background
IGNORE_INDEX = 255
MAX_CLASSES = IGNORE_INDEX - 1


def parse_classes(classes: Any) -> Classes:
    """Validate a mapping from labels, as integers or strings, to names. Label 0 is dropped.

    Raises:
        InputError: If it is not such a mapping, exceeds a limit or has duplicate names or colours.
    """
    is_valid = isinstance(classes, Mapping) and all(str(label).isdecimal() for label in classes)
    items = classes.items() if is_valid else ()
    parsed = {int(label): str(name) for label, name in items if int(label)}
    # A checkpoint of format 1 may have one class more, and can still predict.
    if not 0 < len(parsed) <= MAX_CLASSES + 1 or max(parsed) > MAX_LABEL:
        raise InputError(
            f"Classes must map 1 to {MAX_CLASSES} labels, each up to {MAX_LABEL}, to names, as in "
            f"dataset.classes='{{1: liver, 2: tumour}}'. Got {str(classes)[:200]}."
        )
    if len(set(parsed.values())) < len(parsed):
        raise InputError(f"Class names must be unique. Got {parsed}.")
    colours = list(filter(None, map(parse_colour, parsed.values())))
    if len(set(colours)) < len(colours):
        raise InputError(f"Class colours must be unique. Got {parsed}.")
    return dict(sorted(parsed.items()))


def convert_to_indices(mask: Scan, classes: Classes) -> np.ndarray:
    """Return uint8 class indices, (slices, rows, columns).

    If there is one class, a binary mask is thresholded, whatever its foreground colour.

    Raises:
        InputError: If the mask has a label, colour or segment that is not in `classes`.
    """
    if len(classes) > MAX_CLASSES:
        raise InputError(f"Training and scoring take {MAX_CLASSES} classes, not {len(classes)}.")
    codes, values = decode_mask(mask, allow_blur=len(classes) == 1 or has_class_colours(classes))
    indices_by_label = {label: index for index, label in enumerate(classes, 1)}
    lookup = np.zeros(max(values.codes, default=0) + 1, np.uint8)
    for code, label in match_classes(values, classes).items():
        lookup[code] = indices_by_label[label]
    return map_blocks(lambda block: lookup.take(block.astype(np.intp)), codes, np.uint8)


def convert_to_labels(indices: np.ndarray, classes: Classes) -> np.ndarray:
    """Map class indices to labels, in the smallest unsigned dtype that holds every label."""
    return np.array([0, *classes], np.min_scalar_type(max(classes)))[indices]


def clear_ignored_voxels(mask: np.ndarray) -> np.ndarray:
    """Return class indices with the background for `IGNORE_INDEX`; `mask` itself if it has none."""
    return mask * (mask != IGNORE_INDEX) if mask.max(initial=0) == IGNORE_INDEX else mask


def inspect_mask_values(mask: Scan) -> MaskValues:
    """Summarize the values in a mask, for `infer_classes`. See `decode_mask` for the errors."""
    return decode_mask(mask)[1]


def infer_classes(masks: Iterable[MaskValues]) -> Classes:
    """Return one class if every mask is binary, otherwise one for each segment, colour or label.

    Raises:
        InputError: If the masks' classes cannot be matched, or are so many that the files are
            probably not masks.
    """
    classes = derive_classes(list(masks))
    if len(classes) > MAX_CLASSES // 2:
        raise InputError(
            f"The masks have {len(classes)} distinct values, so they are probably images. "
            "Check the mask directory, or list the labels in dataset.classes."
        )
    return parse_classes(classes)
