"""Patients and splits as the subdirectories and the names of a user's files imply them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from convformer.data import names
from convformer.data.case import Case
from convformer.data.patient_names import group_related_names, has_patient_id, is_category_name
from convformer.data.splits import find_split_name

# Few subdirectories with many cases each are as likely to be sites or diagnoses as patients.
_FEW_DIRECTORY_COUNT = 4
_MANY_CASE_COUNT = 9


@dataclass(frozen=True, kw_only=True)
class LocatedCase(Case):
    """A case of a layout that has no `images/` directory to take its subdirectories from.

    Attributes:
        directories: The names of the directories that may state its split or its patient.
        has_stated_patient: Whether the data states `patient`, so that it is not inferred.
    """

    directories: tuple[str, ...]
    has_stated_patient: bool


class InferredPatients(NamedTuple):
    """The result of `infer_patients`.

    Attributes:
        cases: The cases, with the patient that their subdirectory gives them.
        ambiguous_groups: The names of cases that count as several patients but may be one.
    """

    cases: list[Case]
    ambiguous_groups: list[list[str]]


def apply_split_directories(root: Path, cases: Sequence[Case]) -> list[Case]:
    """Assign each unassigned case under a directory such as `images/test/` to that split."""
    categories = _parse_directories(root, cases)[0]
    split_names = (next(filter(None, map(find_split_name, parts)), None) for parts in categories)
    return [
        replace(case, split_name=case.split_name or split_name)
        for case, split_name in zip(cases, split_names, strict=True)
    ]


def infer_patients(root: Path, cases: Sequence[Case]) -> InferredPatients:
    """Make each patient's subdirectory one patient, and find the cases that remain ambiguous.

    Args:
        root: The data set's directory. The images are in its children, at any depth.
        cases: Those without a stated patient are each their own patient.
    """
    is_stated = [isinstance(case, LocatedCase) and case.has_stated_patient for case in cases]
    others = [case for case, flag in zip(cases, is_stated, strict=True) if not flag]
    inferred, ambiguous_groups = _infer_from_paths(root, others)
    remaining = iter(inferred)
    merged = [c if flag else next(remaining) for c, flag in zip(cases, is_stated, strict=True)]
    return InferredPatients(merged, ambiguous_groups)


def _infer_from_paths(root: Path, cases: Sequence[Case]) -> InferredPatients:
    categories, directories = _parse_directories(root, cases)
    case_counts = Counter(filter(None, directories))
    if _are_ambiguous(case_counts, directories.count(None)):
        groups = defaultdict(list)
        for case, directory in zip(cases, directories, strict=True):
            groups[directory or case.name].append(case.name)
        return InferredPatients(list(cases), [group for group in groups.values() if group[1:]])

    is_grouped = any(count > 1 for count in case_counts.values())
    cases_by_label = defaultdict(list)
    inferred = []
    for case, parts, directory in zip(cases, categories, directories, strict=True):
        inferred.append(replace(case, patient=directory) if directory and is_grouped else case)
        uses_directory = directory and not has_patient_id(case.images[0].name)
        label = "_".join([*parts, str(directory)]) if uses_directory else case.name
        cases_by_label[label].append(inferred[-1])
    related_cases = (
        [case for label in labels for case in cases_by_label[label]]
        for labels in group_related_names(list(cases_by_label))
    )
    ambiguous = (group for group in related_cases if len({case.patient for case in group}) > 1)
    return InferredPatients(inferred, [[case.name for case in group] for group in ambiguous])


def _parse_directories(
    root: Path, cases: Sequence[Case]
) -> tuple[list[tuple[str, ...]], list[str | None]]:
    """Return each case's category directories, and the patient directory below them, if any.

    A level has categories if most of its names say so, or if one directory holds every case.
    """
    paths = [
        case.directories
        if isinstance(case, LocatedCase)
        else case.images[0].relative_to(root).parts[1:-1]
        for case in cases
    ]
    depth = 0
    while level := Counter(parts[depth] for parts in paths if len(parts) > depth):
        category_count = sum(is_category_name(n) or bool(find_split_name(n)) for n in level)
        if 2 * category_count <= len(level) and max(level.values()) < len(cases):
            break
        depth += 1
    directories = [names.normalize_name(p[depth]) if len(p) > depth else None for p in paths]
    return [parts[:depth] for parts in paths], directories


def _are_ambiguous(case_counts: Counter[str], top_level_count: int) -> bool:
    """Whether directories with these case counts cannot be taken for patients."""
    if all(
        has_patient_id(name) or re.fullmatch(r"(p|case)?\W?_?\d+", name) for name in case_counts
    ):
        return False
    is_too_few_to_split = len(case_counts) + top_level_count < 3
    return is_too_few_to_split or (
        len(case_counts) <= _FEW_DIRECTORY_COUNT and max(case_counts.values()) >= _MANY_CASE_COUNT
    )
