"""The names, label values and pixel grids of submissions to the ACDC and ISIC challenges."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

from typing_extensions import override

from convformer.data import names
from convformer.data.datasets import acdc
from convformer.data.datasets.isic import IsicCase
from convformer.data.inputs import Input
from convformer.data.labels import Classes
from convformer.data.scan import Source
from convformer.data.submission_names import (
    ISIC_NAME_SUFFIX,
    find_acdc_phases,
    format_acdc_name,
    match_acdc_file,
)
from convformer.errors import InputError

logger = logging.getLogger(__name__)

ISIC_FOREGROUND_VALUE = 255
# The normalized class names of each structure. "mlv" and "lvc" are nnU-Net's.
_ACDC_CLASS_ALIASES = {
    "RV": ("rv", "right ventricle"),
    "MYO": ("myo", "myocardium", "mlv"),
    "LV": ("lv", "left ventricle", "lvc"),
}
_ACDC_CINE_PATTERN = re.compile(r"patient\d+_4d", re.IGNORECASE)


def convert_classes(classes: Classes, submission_format: str) -> Classes:
    """Return the classes in the same order, keyed by the challenge's label values.

    Raises:
        InputError: If the format is unknown, or the classes are not the challenge's.
    """
    if submission_format == "isic":
        converted = {ISIC_FOREGROUND_VALUE: next(iter(classes.values()))}
        expected_count, expected_classes = 1, "exactly one class"
    elif submission_format == "acdc":
        converted = {
            label: name
            for name in classes.values()
            for label, structure in acdc.CLASSES.items()
            if names.normalize_name(name.replace("_", " ")) in _ACDC_CLASS_ALIASES[structure]
        }
        expected_count, expected_classes = len(acdc.CLASSES), "the classes RV, MYO and LV"
    else:
        raise InputError(f"submission_format must be 'acdc' or 'isic', not {submission_format!r}.")
    if not len(classes) == len(converted) == expected_count:
        raise InputError(
            f"--format {submission_format} requires a model with {expected_classes}, but this one "
            f"has {classes}. Use another run, or omit --format."
        )
    return converted


def convert_inputs(
    inputs: Sequence[Input], submission_format: str
) -> tuple[list[Input], list[str]]:
    """Return the inputs under their submission names, and a message for each that has none."""
    return (_convert_isic_inputs if submission_format == "isic" else _convert_acdc_inputs)(inputs)


class _StoredGridInput(Input):
    """A raster image whose EXIF orientation is ignored, as in ISIC's ground truth."""

    @override
    def open(self) -> Source:
        return IsicCase(self.name, self.name, self.files, masks=()).open()


def _convert_isic_inputs(inputs: Sequence[Input]) -> tuple[list[Input], list[str]]:
    converted: list[Input] = []
    error_messages = []
    for item in inputs:
        if names.get_extension(item.files[0]) in (*names.JPEG_EXTENSIONS, ".png"):
            converted.append(_StoredGridInput(item.name + ISIC_NAME_SUFFIX, item.files))
        else:
            error_messages.append(
                f"{item.files[0]} is not a JPEG or PNG image, which --format isic requires."
            )
    return converted, error_messages


def _convert_acdc_inputs(inputs: Sequence[Input]) -> tuple[list[Input], list[str]]:
    frame_inputs = [item for item in inputs if not _ACDC_CINE_PATTERN.fullmatch(item.name)]
    if 0 < len(frame_inputs) < len(inputs):
        logger.info("Skipping %d 4D files.", len(inputs) - len(frame_inputs))
    phases = find_acdc_phases(item.files[0] for item in frame_inputs)
    converted, error_messages = [], []
    for item in frame_inputs or inputs:
        path = item.files[0]
        if (match := match_acdc_file(path)) and path in phases:
            converted.append(replace(item, name=format_acdc_name(match["patient"], phases[path])))
        else:
            error_messages.append(
                f"{path} is not known to be an ED or ES frame, which --format acdc requires. Name "
                "it as in patient101_frame01.nii.gz, with the patient's Info.cfg beside it."
            )
    return converted, error_messages
