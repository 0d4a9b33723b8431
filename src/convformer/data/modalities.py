"""File names in a directory that holds one case: a file for each modality, and a mask."""

import re
from collections.abc import Sequence
from pathlib import Path

from convformer.data import names

# The spellings of each modality, in channel order. Checkpoints depend on this order.
_MODALITY_PATTERNS = {
    "T1": "t1[wn]?",
    "T1ce": "t1w?[_-]?(?:ce?|gd)",
    "T2": "t2w?",
    "FLAIR": "(?:t2[_-]?)?flair|t2f",
    "PD": "pdw?",
    "DWI": "dwi",
    "ADC": "adc",
    "CT": "ct",
    "PET": "pet|suv",
}
_MODALITY_GROUPS = "|".join(f"(?P<{name}>{text})" for name, text in _MODALITY_PATTERNS.items())
_MODALITY_STEM = re.compile(rf"(?:(?P<prefix>.*?)[_\-. ])??(?:{_MODALITY_GROUPS})", re.IGNORECASE)
MASK_WORD = "gt|ground_?truth|mask|segm?|segmentation|labels?"
_MASK_STEM = re.compile(rf"(?:.*[_\-. ])?(?:{MASK_WORD})", re.IGNORECASE)
KITS_IMAGE_STEM = "imaging"


def split_modality(stem: str) -> tuple[str, str | None]:
    """Return the text before a final modality, and its name: "a-t2f" gives ("a", "FLAIR")."""
    match = _MODALITY_STEM.fullmatch(stem)
    return (match["prefix"] or "", match.lastgroup) if match else (stem, None)


def get_modality(path: Path) -> str | None:
    """Return the modality that ends the file's stem, if there is one."""
    return split_modality(names.get_stem(path))[1]


def has_mask_name(path: Path) -> bool:
    """Whether the stem is, or ends in, a word such as "seg", or the file is a `.seg.nrrd`."""
    is_slicer_file = names.get_extension(path) == ".seg.nrrd"
    return is_slicer_file or bool(_MASK_STEM.fullmatch(names.get_stem(path)))


def sort_channel_files(paths: Sequence[Path]) -> list[Path]:
    """Order files by modality or by a suffix such as `_0000`, if all have one; else as given."""
    if all(map(get_modality, paths)):
        order = list(_MODALITY_PATTERNS)
        return sorted(paths, key=lambda path: order.index(str(get_modality(path))))
    if all(names.CHANNEL_SUFFIX.search(names.get_stem(path)) for path in paths):
        return sorted(paths, key=lambda path: names.get_stem(path)[-4:])
    return list(paths)
