"""Assignment of a data set's cases to patients, and of its patients to splits."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from convformer.config.components import DatasetConfig
from convformer.data.cache import Entry
from convformer.data.case import Case, Dataset, DiscoveryResult
from convformer.data.patients import InferredPatients, apply_split_directories, infer_patients
from convformer.data.split_file import apply_fold_file, apply_split_file
from convformer.data.splits import Split, create_seeded_split, select_fold_patients
from convformer.errors import DataErrors, InputError

log = logging.getLogger(__name__)

_USER_LAYOUTS = ("folder", "ich")  # the other data sets define their patients


def assign_cases(config: DatasetConfig, discovered: DiscoveryResult) -> DiscoveryResult:
    """Apply the directory layout and `dataset.split_file`, and add any conflict to the problems."""
    cases, ambiguous_groups = apply_layout(config, discovered.cases)
    problems = list(discovered.problems)
    try:
        if config.has_fold_file:
            cases = apply_fold_file(Path(str(config.split_file)), cases, config.fold, config.folds)
        elif config.split_file:
            cases, names_patients = apply_split_file(Path(config.split_file), cases)
            ambiguous_groups = [] if names_patients else ambiguous_groups
        _get_assigned_splits(cases)
        _check_ambiguous_groups(config, cases, ambiguous_groups)
    except DataErrors as error:
        problems += error.problems
    return DiscoveryResult(cases, problems)


def apply_layout(config: DatasetConfig, cases: Sequence[Case]) -> InferredPatients:
    """Take splits and, unless `dataset.patient_pattern` has them, patients from subdirectories."""
    if config.name not in _USER_LAYOUTS:
        return InferredPatients(list(cases), [])
    cases = apply_split_directories(Path(config.root), cases)
    pattern = getattr(config, "patient_pattern", None)
    if pattern is not None and re.compile(pattern).groupindex.keys() != {"split"}:
        return InferredPatients(cases, [])
    return infer_patients(Path(config.root), cases)


def has_fixed_test_set(cases: Sequence[Case]) -> bool:
    """Whether the data or a split file assigns the test patients."""
    return any(case.split_name == "test" for case in cases)


def split_cases(
    config: DatasetConfig, dataset: Dataset, cases: Sequence[Case], entries: Mapping[str, Entry]
) -> tuple[list[Case], Split]:
    """Return the cases and the patients of each split. Patients that share an image stay together.

    Raises:
        InputError: If the settings contradict the assigned splits, one image is assigned to two
            splits, or a split has no foreground.
    """
    assigned = _resolve_fold_assignments(config, _get_assigned_splits(cases))
    patients = sorted({case.patient for case in cases})
    labelled = {case.patient for case in cases if any(entries[case.name].voxel_counts)}
    positive = labelled if dataset.stratified else set()
    duplicates = _find_duplicate_images(cases, entries)
    _check_duplicate_assignments(duplicates, assigned)
    split = _draw_split(config, dataset, patients, positive, assigned)
    split_names = split.get_split_names()
    if config.name == "acdc" and config.fold is None and not assigned:
        # The published lists stay, although patients 74 (train) and 76 (validation) are identical.
        split_names |= dict.fromkeys(split.validation, "train")
    is_separated = any(len({split_names[c.patient] for c in group}) > 1 for group in duplicates)
    if is_separated or (duplicates and config.fold is not None):  # all folds must group alike
        example = " and ".join(str(case.images[0]) for case in duplicates[0][:2])
        log.info("Patients with identical images share a split, such as those of %s", example)
        first_patients = _link_patients(patients, duplicates)
        positive = {first_patients[patient] for patient in positive}
        try:
            drawn = _draw_split(
                config, dataset, sorted({*first_patients.values()}), positive, assigned
            )
        except InputError as error:
            raise InputError(
                f"{error} Patients with identical images, such as {example}, count as one."
            ) from None
        split_names = drawn.get_split_names()
        split = Split.from_names(patients, {p: split_names[first_patients[p]] for p in patients})
    for split_name, part in (("train", split.train), ("validation", split.validation)):
        if part and labelled.isdisjoint(part):
            raise InputError(
                f"Every mask of the {split_name} patients in {dataset.root} is empty. "
                "Check the masks, or choose another dataset.split_seed or a dataset.split_file."
            )
    return list(cases), split


def _resolve_fold_assignments(config: DatasetConfig, assigned: dict[str, str]) -> dict[str, str]:
    """The assignments that remain fixed under `dataset.fold`."""
    if config.fold is None:
        return assigned
    test = {patient: name for patient, name in assigned.items() if name == "test"}
    if config.fold == "all" and not test:
        raise InputError(
            "dataset.fold=all trains on every patient outside a fixed test set, but there is none. "
            "List the test patients in dataset.split_file, or set dataset.fold to a number."
        )
    if config.has_fold_file and config.fold != "all":
        # Without a test set the fold is tested, so it must not also select the checkpoint.
        fold_role = "validation" if test else "test"
        return {p: fold_role if name == "validation" else name for p, name in assigned.items()}
    if "validation" in assigned.values() and not test:
        raise InputError(
            "dataset.fold draws its own test patients, but these are already assigned to "
            "training and validation. Drop dataset.fold, or assign a test set."
        )
    return test


def _draw_split(
    config: DatasetConfig,
    dataset: Dataset,
    patients: Sequence[str],
    positive: Collection[str],
    assigned: dict[str, str],
) -> Split:
    remaining = [patient for patient in patients if assigned.get(patient) != "test"]
    if config.fold == "all":
        if not remaining:
            raise InputError("dataset.fold=all has no patients outside the test set to train on.")
        return Split(remaining, [], [patient for patient in patients if patient in assigned])
    if config.fold is not None and not config.has_fold_file:
        seed = dataset.split_seed
        fold = select_fold_patients(remaining, positive, seed, config.fold, config.folds)
        assigned = assigned | dict.fromkeys(fold, "validation" if assigned else "test")
    if not assigned:
        return dataset.create_default_split(patients, positive)
    fractions = (dataset.validation_fraction, dataset.test_fraction)
    return create_seeded_split(patients, positive, dataset.split_seed, *fractions, assigned)


def _get_assigned_splits(cases: Sequence[Case]) -> dict[str, str]:
    first_cases: dict[str, Case] = {}
    overlaps = [
        f"Patient {case.patient} is in both {other.split_name} ({other.name}) and "
        f"{case.split_name} ({case.name}). Splits must not overlap: "
        "keep each patient in one."
        for case in cases
        if case.split_name
        and (other := first_cases.setdefault(case.patient, case)).split_name != case.split_name
    ]
    if overlaps:
        raise DataErrors(overlaps)
    return {patient: str(case.split_name) for patient, case in first_cases.items()}


def _check_ambiguous_groups(
    config: DatasetConfig, cases: Sequence[Case], groups: Sequence[Sequence[str]]
) -> None:
    """Raise `DataErrors` if the cases of a group could fall into different splits."""
    split_names = {case.name: case.split_name for case in cases}
    fixed_splits = {"test"}
    if config.fold is None or config.has_fold_file:
        fixed_splits.add("validation")
        if fixed_splits <= set(split_names.values()):  # nothing is drawn from the training patients
            fixed_splits.add("train")
    for group in groups:
        names = [name for name in group if name in split_names]
        first_split = split_names[names[0]] if names else None
        others = [
            name
            for name in names[1:]
            if first_split not in fixed_splits or split_names[name] != first_split
        ]
        if not others:
            continue
        remedy = "Name the patients in dataset.split_file, a CSV with the columns case and patient."
        if hasattr(config, "patient_pattern"):
            remedy = (
                "Set dataset.patient_pattern to a regular expression that captures the patient: "
                "'^([^_]+)_' takes the text before the first underscore, and '.+' makes each case "
                "its own patient. Or give dataset.split_file the columns case and patient."
            )
        raise DataErrors(
            [
                f"In {config.root}, the paths of the cases {names[0]} and {others[0]} suggest one "
                f"patient, who must not be in two splits. {remedy}"
            ]
        )


def _find_duplicate_images(cases: Sequence[Case], entries: Mapping[str, Entry]) -> list[list[Case]]:
    """The groups of cases that have one image and several patients."""
    groups = defaultdict(list)
    for case in cases:
        if digest := entries[case.name].image_digest:
            groups[digest].append(case)
    return [group for group in groups.values() if len({case.patient for case in group}) > 1]


def _check_duplicate_assignments(
    duplicates: Sequence[Sequence[Case]], assigned: Mapping[str, str]
) -> None:
    problems = [
        f"{first.images[0]} ({first_split}) and {case.images[0]} ({split_name}) are identical "
        "images. Splits must not overlap: remove one, or assign both to one split."
        for first, *others in duplicates
        for case in others
        if (first_split := assigned.get(first.patient, "train"))
        != (split_name := assigned.get(case.patient, "train"))
    ]
    if problems:
        raise DataErrors(problems)


def _link_patients(patients: Sequence[str], duplicates: Sequence[Sequence[Case]]) -> dict[str, str]:
    """Map each patient to the first of those that any chain of identical images connects it to."""
    linked = {patient: {patient} for patient in patients}
    for group in duplicates:
        union = set().union(*(linked[case.patient] for case in group))
        linked.update(dict.fromkeys(union, union))
    return {patient: min(group) for patient, group in linked.items()}
