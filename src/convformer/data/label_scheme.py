"""Labels that are not one class each: an ignore label, and regions, which are unions of labels."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from convformer.data.blocks import map_blocks
from convformer.data.labels import IGNORE_INDEX, Classes


class Region(NamedTuple):
    """A named union of foreground labels. Regions may overlap."""

    name: str
    labels: frozenset[int]


class ScoreTarget(NamedTuple):
    """A class or a region, which has one row for each case in `scores.csv`.

    Attributes:
        label: The class's label, or the region's position, counted from 1.
        name: The class's or the region's name.
        class_indices: The classes that it consists of.
    """

    label: int
    name: str
    class_indices: list[int]

    def select_voxels(self, mask: np.ndarray) -> np.ndarray:
        """Return where the class indices in `mask` belong to the target."""
        selected: np.ndarray = mask == self.class_indices[0]
        for index in self.class_indices[1:]:
            selected |= mask == index
        return selected


@dataclass(frozen=True)
class LabelScheme:
    """How a data set's labels relate to its classes. By default, each label is one class.

    Configured classes take precedence: the regions apply only to `region_classes`, and a class
    may have the ignore label as its own.

    Attributes:
        ignore_label: The label of voxels without an annotation.
        regions: The regions that are scored instead of the classes.
        preferred_labels: Labels that lie in the same regions form one class. Its label is the first
            of them in this sequence, or else the smallest.
    """

    ignore_label: int | None = None
    regions: tuple[Region, ...] = ()
    preferred_labels: tuple[int, ...] = ()

    @cached_property
    def region_classes(self) -> Classes:
        """One class for each set of labels that the regions distinguish."""
        labels = sorted(set(self._class_labels.values()))
        return {label: _format_class_name(label, self.regions) for label in labels}

    def find_extra_labels(self, classes: Classes) -> dict[int, int]:
        """Return the class index, or `IGNORE_INDEX`, of each valid label not in `classes`."""
        indices = {}
        if classes == self.region_classes:
            indices = {
                label: list(classes).index(class_label) + 1
                for label, class_label in sorted(self._class_labels.items())
            }
        if self.ignore_label is not None:
            indices[self.ignore_label] = IGNORE_INDEX
        return {label: index for label, index in indices.items() if label not in classes}

    def extend_classes(self, classes: Classes) -> Classes:
        """Return `classes`, followed by a placeholder class for each extra label."""
        return classes | {
            label: "ignore" if index == IGNORE_INDEX else f"label {label}"
            for label, index in self.find_extra_labels(classes).items()
        }

    def merge_indices(self, mask: np.ndarray, classes: Classes) -> np.ndarray:
        """Convert a mask from the indices of `extend_classes(classes)` to those of `classes`."""
        if not (extra_labels := self.find_extra_labels(classes)):
            return mask
        lookup = np.array([*range(len(classes) + 1), *extra_labels.values()], np.uint8)
        return map_blocks(lookup.take, mask, np.uint8)

    def list_score_targets(self, classes: Classes) -> list[ScoreTarget]:
        """Return the regions if they apply to `classes`, or else the classes."""
        indices = {label: index for index, label in enumerate(classes, 1)}
        if classes != self.region_classes:
            return [ScoreTarget(label, name, [indices[label]]) for label, name in classes.items()]
        return [
            ScoreTarget(position, name, [indices[label] for label in classes if label in labels])
            for position, (name, labels) in enumerate(self.regions, 1)
        ]

    @cached_property
    def _class_labels(self) -> dict[int, int]:
        """The label of the class that each label of a region belongs to."""
        labels = sorted({label for region in self.regions for label in region.labels})
        memberships = {
            label: tuple(label in region.labels for region in self.regions) for label in labels
        }
        first_labels: dict[tuple[bool, ...], int] = {}
        for label in (*self.preferred_labels, *labels):
            if label in memberships:
                first_labels.setdefault(memberships[label], label)
        return {label: first_labels[membership] for label, membership in memberships.items()}


def _format_class_name(label: int, regions: tuple[Region, ...]) -> str:
    """Name the smallest regions with `label`, and the largest overlapping ones without it."""
    including = [region for region in regions if label in region.labels]
    shared_labels = frozenset.intersection(*(region.labels for region in including))
    excluding = [
        region for region in regions if label not in region.labels and region.labels & shared_labels
    ]
    included_names = " and ".join(
        name for name, labels in including if not any(other.labels < labels for other in including)
    )
    excluded_names = " or ".join(
        name for name, labels in excluding if not any(other.labels > labels for other in excluding)
    )
    return f"{included_names} without {excluded_names}" if excluding else included_names
