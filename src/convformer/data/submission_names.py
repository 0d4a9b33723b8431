"""The file names that the ACDC and ISIC challenges require of submitted masks."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from convformer.data import names
from convformer.data.datasets import acdc

ACDC_NAME_PATTERN = re.compile(r"(?P<patient>patient\d+)_(?P<phase>ED|ES)", re.IGNORECASE)
ISIC_NAME_SUFFIX = "_segmentation"


def format_acdc_name(patient: str, phase: str) -> str:
    """Return a stem such as `patient101_ED`."""
    return f"{patient.lower()}_{phase.upper()}"


def match_acdc_file(path: Path) -> re.Match[str] | None:
    """Match a file named by its frame or its phase, with or without a mask or channel suffix."""
    stem = names.MASK_SUFFIX.sub("", names.get_stem(path)).removesuffix("_0000")
    return acdc.FRAME_PATTERN.fullmatch(stem) or ACDC_NAME_PATTERN.fullmatch(stem)


def find_acdc_phases(paths: Iterable[Path]) -> dict[Path, str]:
    """Return "ED" or "ES" for each ACDC file whose phase is known.

    The phase is in the file's name, or in the `Info.cfg` beside it. Without either, a patient's
    frames in that directory are ED and ES if there are exactly two.

    Raises:
        InputError: If an `Info.cfg` is invalid.
    """
    matches = {path: match for path in paths if (match := match_acdc_file(path))}
    frames: dict[tuple[Path, str], set[int]] = defaultdict(set)
    for directory in {path.parent for path in matches}:
        for match in filter(None, map(match_acdc_file, directory.iterdir())):
            if match.re is acdc.FRAME_PATTERN:
                frames[directory, match["patient"].lower()].add(int(match["frame"]))
    phases = {}
    for path, match in matches.items():
        if match.re is ACDC_NAME_PATTERN:
            phases[path] = match["phase"].upper()
            continue
        frame_numbers = sorted(frames[path.parent, match["patient"].lower()])
        frame_phases = acdc.get_frame_phases(path.parent, frame_numbers)
        if phase := frame_phases.get(int(match["frame"])):
            phases[path] = phase
    return phases
