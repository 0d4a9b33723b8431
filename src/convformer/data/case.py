"""Cases (an image with its mask) and the base class of data sets, which discover them on disk."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convformer.data import names
from convformer.data.formats.loading import open_channels
from convformer.data.label_scheme import LabelScheme
from convformer.data.labels import Classes, parse_classes
from convformer.data.mask_values import MaskValues
from convformer.data.masks import inspect_mask, load_mask
from convformer.data.scan import Scan, Source
from convformer.data.splits import Split, create_seeded_split


@dataclass(frozen=True)
class Case:
    """The files and metadata of one labelled image.

    Attributes:
        name: Unique within the data set.
        patient: The patient's identifier. A patient's cases are always in the same split.
        images: One file for each channel.
        masks: One file, unless a subclass overrides `load_ground_truth`.
        split_name: "train", "validation" or "test" if the data assigns a split, otherwise None.
        phase: The cardiac phase, "ED" or "ES", if there is one.
        group: The patient's diagnosis, such as ACDC's "DCM", if the data has one.
        label_scheme: The data set's ignore label and regions.
    """

    name: str
    patient: str
    images: tuple[Path, ...]
    masks: tuple[Path, ...]
    split_name: str | None = None
    phase: str | None = None
    group: str | None = None
    label_scheme: LabelScheme = field(default=LabelScheme(), kw_only=True)

    def open(self) -> Source:
        """Decode the image files.

        Raises:
            InputError: If a file is unreadable or the channels' grids differ.
        """
        return open_channels(self.images)

    def inspect_ground_truth(self) -> MaskValues:
        """Summarize the mask's values, for `infer_classes`."""
        return inspect_mask(self.masks[0])

    def load_ground_truth(self, image: Scan, classes: Classes) -> np.ndarray:
        """Return the mask as uint8 class indices or `IGNORE_INDEX`, (slices, rows, columns).

        Raises:
            InputError: If the mask is not on the grid of `image` or has a label not in `classes`.
        """
        return self.load_mask_file(self.masks[0], image, classes)

    def load_mask_file(self, path: Path, image: Scan, classes: Classes) -> np.ndarray:
        """Apply `load_mask` to the case's ground truth or prediction, with its `label_scheme`."""
        mask = load_mask(path, image, self.label_scheme.extend_classes(classes))
        return self.label_scheme.merge_indices(mask, classes)


class DiscoveryResult(NamedTuple):
    """The cases that were found, and one message for each file that could not be paired."""

    cases: list[Case]
    problems: list[str]


class Dataset:
    """A directory layout. A subclass implements `find`, and receives its config as keywords.

    Args:
        root: The data set's directory.
        classes: A mapping from label to class name; None infers it from the masks.
        split_seed: The seed of random splits.

    Attributes:
        test_fraction: The fraction of all patients in a random test split.
        validation_fraction: The fraction of all patients in a random validation split.
        stratified: Whether random splits are stratified by the presence of foreground.
        channel_names: The modality of each channel, such as "CT", if the data states them.
        download_instructions: Appended to the error message when `root` has no data.
    """

    test_fraction = 0.2
    validation_fraction = 0.1
    stratified = False
    channel_names: Sequence[str] = ()
    download_instructions = "Set dataset.root to the data directory."

    def __init__(self, root: Path, classes: Any, split_seed: int) -> None:
        self.root, self.split_seed = root, split_seed
        self.classes = None if classes is None else parse_classes(classes)

    def find(self) -> DiscoveryResult:
        """Pair the images and masks under `root` by name, without decoding them."""
        raise NotImplementedError

    def create_default_split(
        self, patients: Sequence[str], positive_patients: Collection[str]
    ) -> Split:
        """Return the split to use when neither the data nor the config assigns one.

        Args:
            patients: All patients.
            positive_patients: The patients with foreground; empty unless `stratified`.
        """
        fractions = (self.validation_fraction, self.test_fraction)
        return create_seeded_split(patients, positive_patients, self.split_seed, *fractions)


def pair_files(
    images: Sequence[tuple[str, tuple[Path, ...]]],
    masks: Sequence[tuple[str, Path]],
    mask_directory: Path,
) -> DiscoveryResult:
    """Match images to masks by name, ignoring letter case and mask suffixes such as `_gt`.

    Args:
        images: Pairs of a case name and its files, one for each channel.
        masks: Pairs of a name and a mask file.
        mask_directory: The directory that the message about a missing mask refers to.

    Returns:
        One case for each image with exactly one mask, with the case name as its patient, and a
        message for each other image and each unmatched mask.
    """
    mask_index, result = names.MaskIndex(masks), DiscoveryResult([], [])
    unmatched_masks = dict.fromkeys(path for _, path in masks)
    for name, image_paths in images:
        matches = mask_index.find_masks(name)
        for path in matches:
            unmatched_masks.pop(path, None)
        if len(matches) == 1:
            result.cases.append(Case(name, name, image_paths, (matches[0],)))
        elif matches:
            result.problems.append(
                f"{image_paths[0]} has several masks: {', '.join(map(str, matches))}. Keep one."
            )
        else:
            extension = names.get_extension(image_paths[0])
            result.problems.append(
                f"{image_paths[0]} has no mask. Add {name}_gt{extension} or "
                f"a mask of the same name to {mask_directory}, or remove the image."
            )
    result.problems.extend(
        f"{path} has no image. Add it, or remove the mask." for path in unmatched_masks
    )
    return result


def pair_directories(image_directory: Path, mask_directory: Path) -> DiscoveryResult:
    """Apply `pair_files` to all scan files under two directories."""
    image_paths, mask_paths = map(names.find_scan_files, (image_directory, mask_directory))
    return pair_files(
        [(names.get_case_name(path, image_directory), (path,)) for path in image_paths],
        [(names.get_case_name(path, mask_directory), path) for path in mask_paths],
        mask_directory,
    )
