"""Display names and file name prefixes that distinguish the studies of a report."""

import re
from collections.abc import Sequence
from typing import Any

from convformer.errors import InputError
from convformer.registry import get_display_name, list_built_in_names
from convformer.reporting.pseudonyms import Pseudonymizer
from convformer.reporting.results.identification import format_settings
from convformer.reporting.results.study import Study
from convformer.runs.differences import find_differing_settings
from convformer.runtime.files import compute_digest


def assign_dataset_labels(
    studies: Sequence[Study], dataset_names: Sequence[str], pseudonymizer: Pseudonymizer
) -> None:
    """Set each study's `dataset_label` and `file_prefix`.

    Args:
        studies: All studies of the report.
        dataset_names: The user's display names, each as `NEW` or `OLD=NEW`. `OLD` is a
            `dataset.name` or a label of a report without this argument.
        pseudonymizer: Replaces directory names and private settings.

    Raises:
        InputError: If an entry of `dataset_names` selects no data set, or lacks `OLD` although
            there are several.
    """
    names = [_get_public_name(study, pseudonymizer) for study in studies]
    display_names = [get_display_name("dataset", name) for name in names]
    labels = _append_differences(studies, display_names, pseudonymizer)
    for entry in dataset_names if studies else ():
        # A label can contain "=", so the last one is the separator.
        old_name, _, new_name = (part.strip() for part in entry.rpartition("="))
        indices = [
            index
            for index, study in enumerate(studies)
            if old_name.casefold() in ("", study.dataset_name.casefold(), labels[index].casefold())
        ]
        data_count = len({studies[index].record.data.fingerprint for index in indices})
        if not (new_name and indices) or (data_count > 1 and not old_name):
            raise InputError(
                f"--dataset-name {entry!r} does not name one data set. Write OLD=NEW, where OLD is "
                f"one of: {'; '.join(labels)}."
            )
        for index in indices:
            display_names[index] = new_name
    labels = _append_differences(studies, display_names, pseudonymizer)
    prefixes = [re.sub(r"[^A-Za-z0-9_-]+", "-", name) for name in names]
    for number, (study, label, prefix) in enumerate(zip(studies, labels, prefixes, strict=True), 1):
        study.dataset_label = label
        study.file_prefix = prefix + (str(number) if prefixes.count(prefix) > 1 else "")


def _get_public_name(study: Study, pseudonymizer: Pseudonymizer) -> str:
    """`score --truth` stores the name of the ground truth's directory as `dataset.name`."""
    name = study.dataset_name
    if "backbone" in study.record.settings or name.lower() in list_built_in_names("dataset"):
        return name
    return pseudonymizer.replace_name("Data set", name)


def _append_differences(
    studies: Sequence[Study], labels: Sequence[str], pseudonymizer: Pseudonymizer
) -> list[str]:
    """Make equal labels unique with the settings, the data or the cases in which they differ."""
    unique_labels = list(labels)
    for label in dict.fromkeys(labels):
        indices = [index for index, other in enumerate(labels) if other == label]
        differences = find_differing_settings([_describe_data(studies[i]) for i in indices])
        for index, difference in zip(indices, differences, strict=True):
            if difference:
                unique_labels[index] += (
                    f" ({', '.join(format_settings(difference, pseudonymizer))})"
                )
    return unique_labels


def _describe_data(study: Study) -> dict[str, Any]:
    record = study.record
    dataset = {k: v for k, v in record.settings["dataset"].items() if k not in ("name", "fold")}
    split_digest = compute_digest([record.split, record.data.patients, record.data.classes])
    return {"dataset": dataset, "data": record.data.fingerprint[:6], "split": split_digest[:4]}
