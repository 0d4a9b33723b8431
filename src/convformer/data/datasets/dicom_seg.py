"""DICOM series whose masks are the SEG files that refer to them."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from typing_extensions import override

from convformer.data import names
from convformer.data.case import Case, DiscoveryResult
from convformer.data.formats.dicom.seg_reader import SegReferences, open_segs, read_references
from convformer.data.formats.dicom.series import Stack
from convformer.data.formats.dicom.source import open_stack
from convformer.data.input_search import InputSearch
from convformer.data.inputs import group_dicom_files
from convformer.data.labels import Classes, convert_to_indices, inspect_mask_values
from convformer.data.mask_values import MaskValues
from convformer.data.patients import LocatedCase
from convformer.data.scan import Scan, Source
from convformer.errors import InputError
from convformer.runtime.files import compute_digest

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DicomCase(LocatedCase):
    """A scan whose `images` are the files of `stack`, and whose `masks` are SEG files."""

    stack: Stack = field(repr=False, compare=False)

    @override
    def open(self) -> Source:
        return open_stack(self.stack, always_save_nifti=True)

    @override
    def inspect_ground_truth(self) -> MaskValues:
        return inspect_mask_values(open_segs(self.masks, self.stack))

    @override
    def load_ground_truth(self, image: Scan, classes: Classes) -> np.ndarray:
        return convert_to_indices(open_segs(self.masks, self.stack), classes)


def find_dicom_cases(root: Path) -> tuple[DiscoveryResult, list[str]]:
    """Create a case for each scan under `root` that a SEG refers to. Outputs are not searched.

    Returns:
        The cases and problems, which are both empty if there is no SEG, and ["CT"] if every case
        is a CT.
    """
    search, problems = InputSearch(), list[str]()
    paths = [path for path in search.list_scan_files(root) if not names.get_extension(path)]
    inputs = group_dicom_files(paths, set(), search, problems)
    stacks = [item.stack for item in inputs if item.stack]
    image_paths = {path for stack in stacks for path in stack.files}
    stack_index, seg_paths, seg_count = _StackIndex(stacks), defaultdict(list), 0
    for path in (path for path in paths if path not in image_paths):
        try:
            if references := read_references(path):
                seg_count += 1
                seg_paths[stack_index.find_source(references)].append(path)
        except InputError as error:
            problems.append(str(error))
    if not seg_count:
        return DiscoveryResult([], []), []
    if skipped := [stack for index, stack in enumerate(stacks) if index not in seg_paths]:
        example = skipped[0].directory
        log.info("Skipping %d DICOM series without a SEG, such as in %s", len(skipped), example)
    indices = sorted(seg_paths)
    labelled = [(inputs[index].name, stacks[index], seg_paths[index]) for index in indices]
    is_ct = {stacks[index].frames[0].series.modality for index in indices} == {"CT"}
    result = DiscoveryResult(_create_cases(root, labelled), list(dict.fromkeys(problems)))
    return result, ["CT"] if is_ct else []


class _StackIndex:
    """A lookup of stacks by the UIDs of their series and instances, which may be repeated."""

    def __init__(self, stacks: Sequence[Stack]) -> None:
        self._stacks = stacks
        self._indices: dict[tuple[str | None, str], set[int]] = defaultdict(set)
        for index, stack in enumerate(stacks):
            for frame in stack.frames:
                for uid in filter(None, (frame.series.uid, frame.sop_instance_uid)):
                    self._indices[frame.series.patient_id, uid].add(index)
                    self._indices[None, uid].add(index)

    def find_source(self, seg: SegReferences) -> int:
        """Return the index of the stack that `seg` refers to, preferring its own patient's.

        Raises:
            InputError: If there is none, or more than one.
        """
        for patient_id in (seg.patient_id, None):
            by_series, by_instance = (
                {index for uid in uids for index in self._indices.get((patient_id, uid), ())}
                for uids in (seg.series_uids, seg.instance_uids)
            )
            if matches := sorted(by_series & by_instance or by_instance or by_series):
                break
        else:
            series = ", ".join(sorted(seg.series_uids)) or "no UID"
            raise InputError(
                f"{seg.path} refers to a series ({series}) that is not in dataset.root. "
                "Add the series, or remove the SEG."
            )
        if len(matches) > 1:
            first, second = (self._stacks[index].files[0] for index in matches[:2])
            raise InputError(
                f"{seg.path} refers to {len(matches)} scans, such as those of {first} and "
                f"{second}. Keep only the scan that was segmented, in one directory."
            )
        return matches[0]


def _create_cases(root: Path, labelled: Sequence[tuple[str, Stack, list[Path]]]) -> list[Case]:
    """Each item has the name that `predict` gives the scan, its stack and its SEG files."""
    directories = [stack.files[0].parent.relative_to(root).parts for _, stack, _ in labelled]
    candidates = []
    for (name, stack, _), parts in zip(labelled, directories, strict=True):
        path_name = "_".join([*parts[:-1], name])
        suffixes = stack.frames[0].series.number, compute_digest(stack.identifier)[:8]
        candidates.append([name, path_name, *(f"{path_name}_{text}" for text in suffixes)])
    case_names = list(map(names.format_file_stem, names.select_unique_names(candidates)))
    keys = [stack.frames[0].series for _, stack, _ in labelled]
    # De-identification may give every patient one ID, and every study one UID.
    has_patient_ids = len({key.patient_id for key in keys} - {""}) > 1
    has_study_uids = len({key.study_uid for key in keys} - {""}) > 1
    first_indices: dict[str, int] = {}
    cases: list[Case] = []
    for index, (key, (_, stack, seg_paths)) in enumerate(zip(keys, labelled, strict=True)):
        is_stated = has_patient_ids and bool(key.patient_id)
        first_index = index  # of the scans of one study, which are one patient's
        if has_study_uids and key.study_uid and not is_stated:
            first_index = first_indices.setdefault(key.study_uid, index)
        cases.append(
            DicomCase(
                case_names[index],
                key.patient_id if is_stated else case_names[first_index],
                stack.files,
                tuple(seg_paths),
                directories=directories[first_index],
                has_stated_patient=is_stated,
                stack=stack,
            )
        )
    return cases
