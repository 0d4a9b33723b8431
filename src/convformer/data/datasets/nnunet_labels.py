"""The "labels" of nnU-Net's `dataset.json`: classes, an ignore label and regions."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from convformer.data.label_scheme import LabelScheme, Region
from convformer.data.labels import MAX_CLASSES, Classes


def parse_labels(description: Mapping[str, Any]) -> tuple[Classes, LabelScheme]:
    """Return the class names by label, and the scheme, from the entries of `dataset.json`.

    Raises:
        ValueError: If the labels are malformed or contradict each other.
    """
    entries, ignore_label = _parse_entries(description.get("labels"))
    for name, labels in entries:
        if ignore_label in labels:
            raise ValueError(f"{name} and ignore both have the label {ignore_label}")
        if name.casefold() == "background" and labels != {0}:
            raise ValueError(f"the background has the label {max(labels)}, expected 0")
    if any(len(labels) > 1 for _, labels in entries):
        order = map(parse_integer, _convert_to_list(description.get("regions_class_order")))
        scheme = LabelScheme(ignore_label, _select_regions(entries), tuple(filter(None, order)))
        return scheme.region_classes, scheme
    classes: Classes = {}
    for name, (label,) in entries:
        if classes.setdefault(label, name) != name:
            raise ValueError(f"{classes[label]} and {name} both have the label {label}")
    return classes, LabelScheme(ignore_label)


def parse_integer(value: Any) -> int | None:
    """Return the non-negative integer in a JSON number or string; None for any other value."""
    match = re.fullmatch(r"(\d{1,18})(\.0+)?", str(value).strip())
    return int(match[1]) if match else None


def _parse_entries(labels: Any) -> tuple[list[Region], int | None]:
    """Return each name with its labels, and the ignore label apart from them.

    nnU-Net 2 maps names to labels. Its predecessors do the reverse, and have no ignore label.
    """
    if isinstance(labels, list) and all(isinstance(name, str) for name in labels):
        labels = dict(enumerate(labels))
    if not isinstance(labels, dict):
        raise ValueError('expected an entry such as "labels": {"background": 0, "liver": 1}')
    is_by_label = all(
        parse_integer(key) is not None and isinstance(value, str) for key, value in labels.items()
    )
    entries, ignore_label = [], None
    for key, value in labels.items():
        name, value = (value.strip(), key) if is_by_label else (key.strip(), value)
        parsed = list(map(parse_integer, _convert_to_list(value)))
        if not parsed or None in parsed:
            raise ValueError(f"{name} has the label {value}, expected a non-negative integer")
        if is_by_label or name.casefold() != "ignore":
            entries.append(Region(name, frozenset(x for x in parsed if x is not None)))
        elif len(parsed) == 1 and parsed[0] and ignore_label is None:
            ignore_label = parsed[0]
        else:
            raise ValueError(f"{name} has the label {value}, expected one ignore label above 0")
    return entries, ignore_label


def _select_regions(entries: Sequence[Region]) -> tuple[Region, ...]:
    """Return the entries other than the background."""
    regions = tuple(entry for entry in entries if entry.labels != {0})
    all_labels = {label for region in regions for label in region.labels}
    if max(len(regions), len(all_labels)) > MAX_CLASSES:
        raise ValueError(f"there are more than {MAX_CLASSES} regions or labels")
    if len({region.name for region in regions}) < len(regions):
        raise ValueError("two regions have the same name")
    for name, labels in regions:
        if 0 in labels:
            raise ValueError(f"the region {name} includes the background label 0")
    return regions


def _convert_to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
