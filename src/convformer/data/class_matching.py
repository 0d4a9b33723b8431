"""Assignment of a mask's codes to given classes: by segment name, colour or stored label."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from convformer.data.colours import (
    MIN_VISIBLE_VALUE,
    find_similar_colour,
    format_colour,
    parse_colour,
)
from convformer.data.mask_values import MaskValues, format_values
from convformer.data.names import normalize_name
from convformer.errors import InputError

_DEFAULT_SEGMENT_NAME = re.compile(r"segment \d+")  # 3D Slicer's, after `normalize_segment_name`


def normalize_segment_name(name: str) -> str:
    """Return a comparison key that ignores letter case, and equates underscores with spaces."""
    return normalize_name(name.replace("_", " "))


def has_class_colours(classes: Mapping[int, str]) -> bool:
    """Whether any class name ends in a colour."""
    return any(map(parse_colour, classes.values()))


def get_gray_labels(mask: MaskValues) -> dict[int, int]:
    """Return the gray value of each index of a palette mask; empty unless all of them are gray."""
    is_gray = mask.has_labels and all(len(set(colour)) == 1 for colour in mask.colours.values())
    return {code: colour[0] for code, colour in mask.colours.items() if is_gray and colour[0]}


def match_classes(mask: MaskValues, classes: Mapping[int, str]) -> dict[int, int]:
    """Return the class label of each code of `mask` that is not background.

    Raises:
        InputError: If a segment, colour or label belongs to no class.
    """
    if mask.segment_names and (labels := _match_segment_names(mask, classes)):
        return labels
    if mask.colours and has_class_colours(classes):
        return _match_colours(mask, classes)
    gray_labels = get_gray_labels(mask)
    if gray_labels.keys() == mask.codes and set(gray_labels.values()) <= classes.keys():
        return gray_labels
    if mask.has_labels and mask.codes <= classes.keys():
        return {code: code for code in mask.codes}
    if len(classes) == len(mask.codes) == 1:
        # One colour on black is a binary mask, unless the class is itself a different gray value.
        is_one_colour = mask.colours or (mask.is_raster and min(mask.codes) >= MIN_VISIBLE_VALUE)
        if mask.is_binary or (is_one_colour and (1 in classes or not mask.has_labels)):
            return dict.fromkeys(mask.codes, next(iter(classes)))
    if not mask.has_labels or (has_class_colours(classes) and mask.get_visible_colours()):
        return _match_colours(mask, classes)
    raise InputError(
        f"{mask.path} has label {format_values(sorted(mask.codes - classes.keys()))}, but the data "
        f"set defines only {format_values([0, *classes])}. Check that it is a mask, or add to "
        "dataset.classes."
    )


def check_label_consistency(masks: Iterable[MaskValues], classes: Mapping[int, str]) -> None:
    """Check that masks that are read by stored label agree on what each label means.

    Raises:
        InputError: If palettes or segment names show that files number the classes differently.
    """
    paths_by_label: dict[int, dict[str, Path]] = defaultdict(dict)
    used_labels, has_segments = set(), False
    for mask in masks:
        has_segments |= bool(mask.segment_names)
        for code, label in match_classes(mask, classes).items():
            used_labels.add(label)
            if code in mask.colours:
                paths_by_label[label].setdefault(format_colour(mask.colours[code]), mask.path)
            elif name := _get_custom_name(mask, code):
                paths_by_label[label].setdefault(name, mask.path)
    meanings = [meaning for paths in paths_by_label.values() for meaning in paths]
    # Tools with different palettes number the classes alike; colours that change index do not.
    is_renumbered = len(set(meanings)) < len(meanings) or len(used_labels) < len(classes)
    for label, paths in paths_by_label.items():
        is_class_named = normalize_segment_name(classes[label]) in paths
        is_conflict = is_class_named or (len(classes) > 1 and (has_segments or is_renumbered))
        if len(paths) > 1 and is_conflict:
            (first, first_path), (second, second_path) = list(paths.items())[:2]
            remedy = "segment's name" if has_segments else "colour, as in 'liver #ff0000'"
            raise InputError(
                f"Label {label} is {first} in {first_path}, but {second} in {second_path}. Set "
                f"dataset.classes=null, or give each class in it its {remedy}."
            )


def _get_custom_name(mask: MaskValues, code: int) -> str | None:
    name = normalize_segment_name(mask.segment_names.get(code, ""))
    return None if _DEFAULT_SEGMENT_NAME.fullmatch(name) else name


def _match_segment_names(mask: MaskValues, classes: Mapping[int, str]) -> dict[int, int] | None:
    """Match by name. Return None if the names say nothing, so that the stored labels apply."""
    labels_by_name = {normalize_segment_name(name): label for label, name in classes.items()}
    labels = {
        code: label
        for code, name in mask.segment_names.items()
        if (label := labels_by_name.get(normalize_segment_name(name)))
    }
    unknown_codes = sorted(mask.codes - labels.keys())
    if not unknown_codes:
        return labels
    is_unnamed = not any(_get_custom_name(mask, code) for code in unknown_codes)
    labels_agree = all(code == label for code, label in labels.items())
    if mask.has_labels and (not labels or (is_unnamed and labels_agree)):
        return None
    if len(mask.codes) == len(classes) == 1:
        return dict.fromkeys(mask.codes, next(iter(classes)))
    raise InputError(
        f"{mask.path} has the segment {mask.segment_names[unknown_codes[0]]!r}, but the classes "
        f"are {list(classes.values())}. Rename the segment, or add its name to dataset.classes."
    )


def _match_colours(mask: MaskValues, classes: Mapping[int, str]) -> dict[int, int]:
    labels_by_colour = {
        colour: label for label, name in classes.items() if (colour := parse_colour(name))
    }
    labels = {}
    for code, colour in (mask.get_visible_colours() or {}).items():
        class_colour = find_similar_colour(colour, labels_by_colour, mask.colour_tolerance)
        if class_colour is None:
            raise InputError(
                f"{mask.path} has the colour {format_colour(colour)}, which belongs to none of the "
                f"classes {list(classes.values())}. End each class name with its colour, as in "
                f"\"dataset.classes={{1: 'liver {format_colour(colour)}'}}\", or set it to null."
            )
        labels[code] = labels_by_colour[class_colour]
    return labels
