"""The user's own data, in any of the layouts that `docs/layouts.md` describes."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from typing_extensions import override

from convformer.data import names
from convformer.data.case import Case, Dataset, DiscoveryResult, pair_directories
from convformer.data.datasets import nnunet
from convformer.data.datasets.case_directories import find_directory_cases
from convformer.data.datasets.manifest import (
    MANIFEST_NAME,
    find_manifest_cases,
    read_manifest_table,
)
from convformer.data.input_search import is_dicom
from convformer.data.split_file import parse_split_name
from convformer.errors import InputError, catch_input_error

log = logging.getLogger(__name__)


class Folder(Dataset):
    """A generic data set. Unless `classes` is set, nnU-Net's `dataset.json` provides it if present.

    Args:
        patient_pattern: A regular expression to search for in each case name. The patient is the
            group named `patient`, else the first matching group, else the whole match. A
            group named `split` assigns the split. None leaves both to `data.patients`.
        **kwargs: The arguments of `Dataset`.

    Raises:
        InputError: If the pattern or `dataset.json` is invalid.
    """

    download_instructions = (
        "Set dataset.root to a CSV with the columns image and mask, or to a directory with one of "
        "these: manifest.csv; images/ and masks/, whose files match by name; nnU-Net's imagesTr/ "
        "and labelsTr/; a directory for each case, with its images and a mask such as seg.nii.gz; "
        "DICOM series and their SEG files."
    )

    def __init__(self, patient_pattern: str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        try:
            self.pattern = None if patient_pattern is None else re.compile(str(patient_pattern))
        except re.error as error:
            raise InputError(
                f"dataset.patient_pattern is not a valid regular expression: {error}."
            ) from None
        self.classes = self.classes or nnunet.read_classes(self.root)
        self.channel_names = nnunet.read_channel_names(self.root)

    @override
    def find(self) -> DiscoveryResult:
        paired, channel_names = _find_layout(self.root)
        self.channel_names = channel_names or self.channel_names
        result = DiscoveryResult([], paired.problems)
        scheme = nnunet.read_label_scheme(self.root)
        for case in (replace(case, label_scheme=scheme) for case in paired.cases):
            try:
                result.cases.append(self._apply_patient_pattern(case))
            except InputError as error:
                result.problems.append(str(error))
        return result

    def _apply_patient_pattern(self, case: Case) -> Case:
        if self.pattern is None:
            return case
        match = self.pattern.search(case.name)
        if not match:
            raise InputError(
                f"{case.images[0]} does not match dataset.patient_pattern, "
                f"{self.pattern.pattern}. Rename it, or change the pattern."
            )
        groups = match.groupdict()
        split_name = groups.get("split")
        captures = [match[index] for index in range(1, self.pattern.groups + 1)]
        default_patient = case.name if split_name else next(filter(None, captures), match[0])
        return replace(
            case,
            patient=names.normalize_name(groups.get("patient") or default_patient),
            split_name=parse_split_name(split_name, str(case.images[0]))
            if split_name
            else case.split_name,
        )


def _find_layout(root: Path) -> tuple[DiscoveryResult, list[str]]:
    """Return the cases of the layout that `root` has, and any channel names that they state."""
    if not root.is_dir():
        return find_manifest_cases(root) if root.is_file() else (DiscoveryResult([], []), [])
    manifest = next((p for p in sorted(root.iterdir()) if p.name.lower() == MANIFEST_NAME), None)
    # A download may have a manifest.csv of another kind, such as a list of checksums.
    error = catch_input_error(read_manifest_table, manifest) if manifest else None
    if manifest and not isinstance(error, InputError):
        log.info("Reading the cases that %s lists", manifest)
        return find_manifest_cases(manifest)
    images = names.find_subdirectory(root, "images")
    masks = names.find_subdirectory(root, "masks", "labels")
    paired = pair_directories(images, masks) if images and masks else DiscoveryResult([], [])
    if not any(paired):
        paired = nnunet.find_nnunet_cases(root)
    elif names.find_subdirectory(root, "imagesTr"):
        log.warning("%s has both images/ and imagesTr/. Only images/ is read.", root)
    paired, channel_names = (paired, []) if any(paired) else _search_subdirectories(root)
    if isinstance(error, InputError):
        if not any(paired):
            raise error
        log.warning("Ignoring the manifest. %s", error)
    return paired, channel_names


def _search_subdirectories(root: Path) -> tuple[DiscoveryResult, list[str]]:
    """Find the layouts that have no fixed directory names."""
    directory_result, channel_names = find_directory_cases(root)
    if not any(is_dicom(path) for path in names.walk_files(root) if not names.get_extension(path)):
        return directory_result, channel_names
    from convformer.data.datasets.dicom_seg import find_dicom_cases

    dicom_result, dicom_channel_names = find_dicom_cases(root)
    if directory_result.cases and dicom_result.cases:
        raise InputError(
            f"{root} has masks in two layouts: {directory_result.cases[0].masks[0]} is in a case's "
            f"directory, and {dicom_result.cases[0].masks[0]} is a DICOM SEG. Set dataset.root to "
            "a directory that has only one of them."
        )
    if dicom_result.cases or not any(directory_result):
        return dicom_result, dicom_channel_names
    return directory_result, channel_names
