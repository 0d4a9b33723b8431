"""One directory for each case, with its modalities and its mask, as in BraTS and KiTS."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from convformer.data import names
from convformer.data.case import DiscoveryResult
from convformer.data.modalities import get_modality, has_mask_name, sort_channel_files
from convformer.data.patients import LocatedCase
from convformer.errors import InputError

log = logging.getLogger(__name__)

# The patient in BraTS's names, which end in a time point from 2017 to 2019 and since 2023.
_BRATS_PATIENT = re.compile(
    r"brats-.+-\d{5}(?=-\d{3}$)|brats1[789]_.+_.+(?=_\d$)|brats.*\d$", re.IGNORECASE
)


def find_directory_cases(root: Path) -> tuple[DiscoveryResult, list[str]]:
    """Create a case for each directory under `root` that has images and a mask.

    Returns:
        The cases and problems, which are both empty if no directory has images and exactly one
        mask, and the modality of each channel, if the file names state it.
    """
    images: dict[Path, list[Path]] = defaultdict(list)
    masks: dict[Path, list[Path]] = defaultdict(list)
    for path in names.find_scan_files(root):
        (masks if has_mask_name(path) else images)[path.parent].append(path)
    labelled = {directory: masks[directory] for directory in images if directory in masks}
    result = DiscoveryResult([], [])
    if not any(len(paths) == 1 for paths in labelled.values()):
        return result, []

    case_names = names.select_unique_names(
        [(d.absolute().name, "_".join(d.relative_to(root).parts) or root.name) for d in labelled]
    )
    for name, (directory, mask_paths) in zip(case_names, labelled.items(), strict=True):
        try:
            result.cases.append(_create_case(name, root, images[directory], mask_paths))
        except InputError as error:
            result.problems.append(str(error))
    # A case's subdirectories hold further annotations, such as each rater's in KiTS.
    unpaired = [d for d in images | masks if labelled.keys().isdisjoint([d, *d.parents])]
    result.problems.extend(
        f"{masks[d][0]} has no image beside it. Add it, or remove the mask."
        for d in unpaired
        if d in masks
    )
    if skipped := [directory for directory in unpaired if directory in images]:
        log.warning("Skipping %d directories without a mask, such as %s", len(skipped), skipped[0])

    modalities = [tuple(map(get_modality, case.images)) for case in result.cases]
    counts = Counter(modalities)
    expected = max(counts, key=lambda key: (counts[key], len(key)), default=())
    cases = []
    for case, actual in zip(result.cases, modalities, strict=True):
        if actual == expected:
            cases.append(case)
        else:
            result.problems.append(_describe_mismatch(case.images, expected))
    return DiscoveryResult(cases, result.problems), list(filter(None, expected))


def _create_case(
    name: str, root: Path, images: Sequence[Path], masks: Sequence[Path]
) -> LocatedCase:
    directory = masks[0].parent
    if len(masks) > 1:
        raise InputError(
            f"{directory} has several masks: {_format_names(masks)}. Keep one, or list the images "
            "and masks in a manifest.csv."
        )
    volumes = [path for path in images if names.get_extension(path) not in names.RASTER_EXTENSIONS]
    images = sort_channel_files(volumes or images)  # a PNG beside a volume is a preview
    if len(images) > 1 and len(set(map(get_modality, images)) - {None}) < len(images):
        raise InputError(
            f"{directory} has the images {_format_names(images)}, but their names do not each end "
            "in a different modality, such as _t1 or _flair. Remove the extra files, or list the "
            "channels in a manifest.csv."
        )
    match = _BRATS_PATIENT.match(directory.name)
    return LocatedCase(
        name,
        match[0] if match else name,
        tuple(images),
        tuple(masks),
        directories=directory.relative_to(root).parts,
        has_stated_patient=bool(match),
    )


def _describe_mismatch(images: Sequence[Path], expected: Sequence[str | None]) -> str:
    actual, directory = list(map(get_modality, images)), images[0].parent
    if missing := [modality for modality in expected if modality and modality not in actual]:
        return (
            f"{directory} has no {' or '.join(missing)} image, unlike most cases. "
            "Add it, or remove the directory."
        )
    extra_paths = [path for path in images if get_modality(path) not in expected]
    return (
        f"{directory} has {_format_names(extra_paths)}, a modality that most cases do not have. "
        "Remove or rename it."
    )


def _format_names(paths: Sequence[Path]) -> str:
    return ", ".join(path.name for path in paths[:6]) + (", …" if paths[6:] else "")
