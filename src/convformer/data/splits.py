"""Patient-level training, validation and test splits."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from convformer.data.names import normalize_name
from convformer.errors import InputError
from convformer.runtime.files import compute_digest

_SPLIT_PATTERNS = {"train": "train(ing)?", "validation": "val(id(ation)?)?", "test": "test(ing)?"}


class Split(NamedTuple):
    """Three disjoint lists of patients."""

    train: list[str]
    validation: list[str]
    test: list[str]

    @classmethod
    def from_names(cls, patients: Sequence[str], split_names: Mapping[str, str]) -> "Split":
        """Group `patients` by their values in `split_names`."""
        return cls(*([p for p in patients if split_names[p] == name] for name in cls._fields))

    def get_split_names(self) -> dict[str, str]:
        """Return the split of each patient."""
        return {patient: name for name, part in self._asdict().items() for patient in part}


def find_split_name(text: str) -> str | None:
    """Return "train", "validation" or "test" for an alias such as "Val" or "test_set"."""
    for split_name, pattern in _SPLIT_PATTERNS.items():
        if re.fullmatch(f"{pattern}[ _-]?(set|data|dataset|images)?", normalize_name(text)):
            return split_name
    return None


def create_seeded_split(
    patients: Sequence[str],
    positive_patients: Collection[str],
    seed: int,
    validation_fraction: float,
    test_fraction: float,
    assignments: Mapping[str, str] | None = None,
) -> Split:
    """Split patients pseudo-randomly, keeping any validation and test assignments.

    Args:
        patients: All patients.
        positive_patients: The patients to stratify by; empty for no stratification.
        seed: The seed of the shuffle.
        validation_fraction: The fraction of all patients to sample for validation.
        test_fraction: The fraction of all patients to sample for testing.
        assignments: Split names by patient. A validation or test split without assigned patients
            is sampled from the training and unassigned patients.

    Raises:
        InputError: If no patient remains for training.
    """
    assignments = assignments or {}
    candidates = [patient for patient in patients if assignments.get(patient, "train") == "train"]
    remaining = _shuffle_patients(candidates, seed)
    held_out = {}
    for name, fraction in (("test", test_fraction), ("validation", validation_fraction)):
        assigned = [patient for patient in patients if assignments.get(patient) == name]
        count = max(1, round(fraction * len(patients)))
        held_out[name] = assigned or _select_stratified(remaining, positive_patients, count)
        selected = set(held_out[name])
        remaining = [patient for patient in remaining if patient not in selected]
    if not remaining:
        raise InputError(
            f"None of the {len(patients)} patients remains for training. "
            "Training, validation and test each need at least one."
        )
    return Split(sorted(remaining), sorted(held_out["validation"]), sorted(held_out["test"]))


def select_fold_patients(
    patients: Sequence[str],
    positive_patients: Collection[str],
    seed: int,
    fold_index: int,
    fold_count: int,
) -> list[str]:
    """Return the test patients of one cross-validation fold. The folds partition `patients`.

    Args:
        patients: All patients.
        positive_patients: The patients to stratify by; empty for no stratification.
        seed: The seed of the shuffle.
        fold_index: From 0 to `fold_count - 1`.
        fold_count: From 2 to the number of patients.

    Raises:
        InputError: If `fold_index` or `fold_count` is out of range.
    """
    if not (0 <= fold_index < fold_count and 2 <= fold_count <= len(patients)):
        raise InputError(
            f"dataset.fold={fold_index} with dataset.folds={fold_count} is out of range: folds "
            f"count from 0, and dataset.folds must be from 2 to {len(patients)}, the patient count."
        )
    shuffled = _shuffle_patients(patients, seed)
    ordered = sorted(shuffled, key=lambda patient: patient in positive_patients)
    return ordered[fold_index::fold_count]


def _shuffle_patients(patients: Sequence[str], seed: int) -> list[str]:
    """Sort by hash, so that the order does not depend on any library's random generator."""
    return sorted(patients, key=lambda patient: compute_digest([seed, patient]))


def _select_stratified(
    candidates: Sequence[str], positive_patients: Collection[str], count: int
) -> list[str]:
    """Take `count` candidates in order, preserving the fraction of positive patients."""
    positives = [patient for patient in candidates if patient in positive_patients]
    negatives = [patient for patient in candidates if patient not in positive_patients]
    positive_count = round(count * len(positives) / max(1, len(candidates)))
    # Take at least one positive patient, unless it is the only one.
    positive_count = max(positive_count, len(positives) > 1, count - len(negatives))
    return positives[:positive_count] + negatives[: count - positive_count]
