"""ACDC's download layout: one directory per patient, with the ED and ES frames and masks."""

import logging
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from typing_extensions import override

from convformer.data import names
from convformer.data.case import Dataset, DiscoveryResult, pair_files
from convformer.data.splits import Split
from convformer.errors import InputError

log = logging.getLogger(__name__)

# AgileFormer's published lists; the test patients are nnFormer's. The authors' are unpublished.
TEST_PATIENTS = (2, 3, 8, 9, 12, 14, 17, 24, 42, 48, 49, 53, 55, 64, 67, 79, 81, 88, 92, 95)
VALIDATION_PATIENTS = (19, 21, 29, 33, 41, 50, 61, 71, 76, 80)
PATIENT_COUNT = 100

CLASSES = {1: "RV", 2: "MYO", 3: "LV"}
FRAME_PATTERN = re.compile(
    r"(?P<patient>patient\d+)_frame(?P<frame>\d+)(?P<mask>_gt)?", re.IGNORECASE
)
PHASES = ("ED", "ES")
# A key, then ":" or "=" (or only whitespace, at the start of a line), then its value.
_INFO_ENTRY = re.compile(
    r"""(?: ^ | (?=[A-Z]{2,5}["']?[ \t]*[:=]) ) \b (ED|ES|GROUP) ["']? [ \t]* [:= \t] [ \t]*
    ["']? ( [^\s"';,]* (?:,\d+)? )""",
    re.MULTILINE | re.VERBOSE,
)


class PatientInfo(NamedTuple):
    """The contents of a patient's `Info.cfg`.

    Attributes:
        phases: "ED" and "ES" by frame number.
        group: The diagnosis in upper case, such as "DCM", if there is one.
    """

    phases: dict[int, str]
    group: str | None = None


class Acdc(Dataset):
    """The ACDC cardiac MRI data set. ED and ES frames are separate cases.

    Args:
        official_test: Whether to test on the patients in the download's `testing` directory.
        **kwargs: The arguments of `Dataset`, except `classes`.
    """

    download_instructions = (
        "Download ACDC from https://www.creatis.insa-lyon.fr/Challenge/acdc/databases.html and "
        "unpack it there, or set dataset.root to its location.\n"
        "To try generated data first: python train.py dataset=phantom scale=compact"
    )

    def __init__(self, official_test: bool, **kwargs: Any) -> None:
        super().__init__(classes=CLASSES, **kwargs)
        self.official_test = official_test

    @override
    def find(self) -> DiscoveryResult:
        training, testing = _find_split_directories(self.root)
        if not self.official_test:
            return _find_patients(training, split_name=None)
        if training == testing:  # `root` is the testing directory
            training = names.find_subdirectory(training.resolve().parent, "training") or training
        cases, problems = _find_patients(training, None) if training != testing else ([], [])
        if testing:
            test_cases, test_problems = _find_patients(testing, split_name="test")
            return DiscoveryResult(cases + test_cases, problems + test_problems)
        if cases:
            raise InputError(
                "dataset.official_test requires the download's testing directory "
                f"next to {training}."
            )
        return DiscoveryResult(cases, problems)

    @override
    def create_default_split(
        self, patients: Sequence[str], positive_patients: Collection[str]
    ) -> Split:
        split = Split([], [], [])
        for patient in patients:
            number = int(re.sub(r"\D", "", patient) or 0)
            if number in TEST_PATIENTS:
                split.test.append(patient)
            elif number in VALIDATION_PATIENTS:
                split.validation.append(patient)
            else:
                split.train.append(patient)
        if len(patients) != PATIENT_COUNT:
            log.warning(
                "%s has %d patients, not ACDC's %d, so %s.",
                *(self.root, len(patients), PATIENT_COUNT),
                "a subset of the published split is used" if all(split) else "the split is random",
            )
        return split if all(split) else super().create_default_split(patients, positive_patients)


def has_official_test(root: Path) -> bool:
    """Whether `Acdc` with `official_test=True` finds patients in a `testing` directory.

    Args:
        root: The download's top directory, or its `database`, `training` or `testing` directory.
    """
    return _find_split_directories(root)[1] is not None


def _find_split_directories(root: Path) -> tuple[Path, Path | None]:
    """Return the directory of the patients under `root`, and `testing` if it has patients."""
    base_directory = names.find_subdirectory(root, "ACDC") or root
    base_directory = names.find_subdirectory(base_directory, "database") or base_directory
    training = names.find_subdirectory(base_directory, "training") or base_directory
    if names.normalize_name(training.resolve().name) == "testing":
        candidates: list[Path | None] = [training]
    else:
        parents = (base_directory, training.absolute().parent)
        candidates = [names.find_subdirectory(parent, "testing") for parent in parents]
    return training, next(filter(_list_patient_directories, filter(None, candidates)), None)


def _list_patient_directories(parent: Path) -> list[Path]:
    return [
        path
        for path in (sorted(parent.iterdir()) if parent.is_dir() else [])
        if path.is_dir() and re.fullmatch(r"patient\d+", path.name, re.IGNORECASE)
    ]


def _find_patients(parent: Path, split_name: str | None) -> DiscoveryResult:
    result = DiscoveryResult([], [])
    for directory in _list_patient_directories(parent):
        images, masks, frames = [], [], {}
        for path in names.find_scan_files(directory):
            if match := FRAME_PATTERN.fullmatch(name := names.get_stem(path)):
                frames[name] = int(match["frame"])
                if match["mask"]:
                    masks.append((name, path))
                else:
                    images.append((name, (path,)))
        cases, problems = pair_files(images, masks, directory)
        try:
            info = _read_patient_info(directory, sorted(set(frames.values())))
        except InputError as error:
            result.problems.append(str(error))
            continue
        if not frames:
            problems.append(f"{directory} lacks its ED or ES frame. Download it again.")
        problems.extend(
            f"{directory} lacks its ED or ES frame: Info.cfg has {phase}: {frame}, but there is no "
            f"{directory.name}_frame{frame:02d}.nii.gz. Correct Info.cfg, or download it again."
            for frame, phase in info.phases.items()
            if frames and frame not in frames.values()
        )
        result.problems.extend(problems)
        result.cases.extend(
            replace(
                case,
                patient=directory.name.lower(),
                split_name=split_name,
                phase=info.phases.get(frames[case.name]),
                group=info.group,
            )
            for case in cases
        )
    return result


def get_frame_phases(directory: Path, frames: Sequence[int]) -> dict[int, str]:
    """Return "ED" or "ES" by frame number.

    Args:
        directory: A patient's directory, whose `Info.cfg` specifies the phases.
        frames: Frame numbers in ascending order. Without `Info.cfg`, exactly two are taken as ED
            and ES, and any other number of frames has no phases.

    Raises:
        InputError: If `Info.cfg` does not give ED and ES one frame number each.
    """
    return _read_patient_info(directory, frames).phases


def _read_patient_info(directory: Path, frames: Sequence[int]) -> PatientInfo:
    if path := next(directory.glob("[Ii][Nn][Ff][Oo].[Cc][Ff][Gg]"), None):
        return read_info_file(path)
    return PatientInfo(dict(zip(frames, PHASES, strict=True)) if len(frames) == 2 else {})


def read_info_file(path: Path) -> PatientInfo:
    """Parse `key: value` or `key = value` entries in any letter case, ignoring comments.

    Raises:
        InputError: If a phase is missing or is not a frame number, if a key has two values, or if
            ED equals ES.
    """
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    text = re.sub(r"(?m)(#|^\s*;).*", "", unicodedata.normalize("NFKC", text))
    values: dict[str, str] = {}
    for key, value in _INFO_ENTRY.findall(text.upper()):
        value = value.rstrip(".")
        if key in PHASES:
            if not (match := re.fullmatch(r"(\d{1,9})([.,]0+)?", value)):
                raise InputError(f'{path} has {key}: "{value}". Replace it by a frame number.')
            value = str(int(match[1]))
        if values.setdefault(key, value) != value:
            raise InputError(f"{path} has both {key}: {values[key]} and {key}: {value}. Keep one.")
    if missing := [phase for phase in PHASES if phase not in values]:
        raise InputError(
            f"{path} has no {' or '.join(missing)} frame. "
            'It must be UTF-8 text with lines such as "ED: 1" and "ES: 12".'
        )
    if values["ED"] == values["ES"]:
        raise InputError(f"{path} has frame {values['ED']} as both ED and ES. Correct one.")
    return PatientInfo({int(values[phase]): phase for phase in PHASES}, values.get("GROUP") or None)
