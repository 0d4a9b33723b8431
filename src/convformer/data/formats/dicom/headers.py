"""Recognition of DICOM files, and access to attributes that may not conform to the standard."""

import math
import re
import warnings
from pathlib import Path

import pydicom
from pydicom import uid
from pydicom.datadict import dictionary_VR
from pydicom.valuerep import STR_VR

from convformer.errors import InputError

# Both libraries warn about each non-conformant value. The values that matter are checked here.
warnings.filterwarnings("ignore", module=r"(pydicom|highdicom)\.")

DICOM_EXTENSIONS = (".dcm", ".dicom", ".ima")
# Without a preamble, a file starts with an element of group 0002 or 0008: its tag, then its VR or
# its length. The second alternative is big endian.
_FIRST_ELEMENT = re.compile(
    rb"[\x02\x08]\0[\0-\x20]\0([A-Z]{2}|[\0-\x80]\0\0\0)|\0\x08\0[\0-\x20][A-Z]{2}"
)
_TRANSFER_SYNTAX_BY_ENCODING = {  # by (implicit VR, little endian)
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


def is_dicom(path: Path) -> bool:
    """Whether a file has a DICOM extension or starts like DICOM."""
    has_extension = path.suffix.lower() in DICOM_EXTENSIONS
    if not path.is_file():
        return has_extension and not path.exists()  # a broken link, which reading will report
    if has_extension:
        return True
    try:
        with path.open("rb") as file:
            prefix = file.read(132)
    except OSError:  # it may be a slice, so reading must report it
        return True
    return prefix[128:] == b"DICM" or bool(_FIRST_ELEMENT.match(prefix))


def get_dicom_stem(path: Path) -> str:
    """Return the file name without a DICOM extension. Other suffixes may be part of a UID."""
    return path.stem if path.suffix.lower() in DICOM_EXTENSIONS else path.name


def read_dataset(path: Path, include_pixels: bool = False) -> pydicom.Dataset:
    """Read a file with or without its preamble and file meta. A transfer syntax is always set."""
    dataset = pydicom.dcmread(path, stop_before_pixels=not include_pixels, force=True)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        is_implicit_vr, is_little_endian = map(bool, dataset.original_encoding)
        syntax = _TRANSFER_SYNTAX_BY_ENCODING[is_implicit_vr, is_little_endian]
        dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


class Attributes:
    """A lookup by keyword in several data sets, of which the first with a value is used.

    Text is decoded as Latin-1 whatever the character set, so it suits comparison, not display.

    Args:
        path: The file, for error messages.
        *datasets: In order of precedence.
    """

    def __init__(self, path: Path, *datasets: pydicom.Dataset) -> None:
        self.path, self.datasets = path, datasets

    def get_values(self, keyword: str) -> list[str]:
        """Return the attribute's values as text; an empty list if it is absent or empty."""
        tag = pydicom.tag.Tag(keyword)
        for dataset in self.datasets:
            if tag not in dataset:
                continue
            value = dataset.get_item(tag).value
            if isinstance(value, bytes) and dictionary_VR(tag) in STR_VR:
                values = value.decode("latin-1").split("\\")  # pydicom rejects "0,5" as a number
            else:
                element = dataset[tag]
                values = element.value if element.VM > 1 else [element.value][: element.VM]
            values = [str(value).strip(" \0") for value in values]
            if any(values):
                return values
        return []

    def get_text(self, *keywords: str) -> str:
        """Return the first of the attributes that has a value, or an empty string."""
        return "\\".join(next(filter(None, map(self.get_values, keywords)), []))

    def get_numbers(self, keyword: str, count: int) -> tuple[float, ...] | None:
        """Return `count` finite numbers, written with a decimal point or comma, or else None."""
        try:
            numbers = tuple(float(value.replace(",", ".")) for value in self.get_values(keyword))
        except ValueError:
            return None
        return numbers if len(numbers) == count and all(map(math.isfinite, numbers)) else None

    def get_number(self, *keywords: str) -> float:
        """Return the first of the attributes that is a number other than 0, or else 0."""
        numbers = (self.get_numbers(keyword, 1) for keyword in keywords)
        return next((number[0] for number in numbers if number and number[0]), 0.0)

    def get_checked_number(self, keyword: str) -> float:
        """Return the attribute's number, or 0 if it is absent or empty.

        Raises:
            InputError: If it has a value that is not one number.
        """
        if (text := self.get_text(keyword)) and not self.get_numbers(keyword, 1):
            raise InputError(
                f"{self.path} has {keyword}={text!r}, expected one number. Repair its header."
            )
        return self.get_number(keyword)
