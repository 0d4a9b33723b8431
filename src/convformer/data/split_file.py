"""`dataset.split_file`: a CSV of patients and splits, or nnU-Net's `splits_final.json`."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from convformer.data import names
from convformer.data.case import Case
from convformer.data.split_table import read_split_rows
from convformer.data.splits import find_split_name
from convformer.errors import DataErrors, InputError, summarize_exception
from convformer.runtime.files import read_json

log = logging.getLogger(__name__)


class _Fold(BaseModel):
    """One element of `splits_final.json`."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    train: Annotated[list[str], Field(min_length=1)]
    val: Annotated[list[str], Field(min_length=1)]


def parse_split_name(text: str, location: str) -> str:
    """Return the result of `find_split_name`.

    Raises:
        InputError: If `text` names no split. The message starts with `location`.
    """
    if split_name := find_split_name(text):
        return split_name
    hint = " To define folds, use nnU-Net's splits_final.json." if text.isdecimal() else ""
    raise InputError(f"{location}: the split {text!r} is not train, validation or test.{hint}")


def apply_split_file(path: Path, cases: Sequence[Case]) -> tuple[list[Case], bool]:
    """Apply a CSV's patients and splits.

    Args:
        path: A UTF-8 CSV with at least two of the columns case, patient and split.
        cases: All cases of the data set. Their order is preserved.

    Returns:
        The cases that the file lists, and whether it gives the patient of each.

    Raises:
        InputError: If the file is unreadable, or its columns are missing or ambiguous.
        DataErrors: If it lists no cases, or with one message for each invalid row.
    """
    rows = read_split_rows(path)
    listed_cases = _apply_rows(path, ((f"line {n}", row) for n, row in rows.items()), cases)
    names_patients = all({"case", "patient"} <= row.keys() for row in rows.values())
    return _select_cases(path, cases, listed_cases), names_patients


def read_folds(path: Path) -> list[dict[str, list[str]]]:
    """Return the sorted "train" and "val" case names of each fold of a `splits_final.json`.

    Raises:
        InputError: If the file is unreadable or has another structure.
    """
    try:
        folds = TypeAdapter(list[_Fold]).validate_python(read_json(path))
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {path} ({summarize_exception(error)}). It must be a list of folds, each "
            'with the lists "train" and "val", as nnU-Net writes it.'
        ) from None
    return [{"train": sorted(fold.train), "val": sorted(fold.val)} for fold in folds]


def apply_fold_file(
    path: Path, cases: Sequence[Case], fold: int | str | None, fold_count: int
) -> list[Case]:
    """Return the cases of one fold of a `splits_final.json`, and those of the fixed test set.

    Args:
        path: The file.
        cases: All cases of the data set. Their order is preserved.
        fold: `dataset.fold`. With "all", every listed case is a training case.
        fold_count: `dataset.folds`.

    Raises:
        InputError: If the file is invalid, or does not have that fold or that many folds.
        DataErrors: With one message for each unknown, repeated or test case that it lists.
    """
    folds = read_folds(path)
    if fold is None:
        raise InputError(
            f"{path} defines {len(folds)} folds. Select one with dataset.fold, from 0 to "
            f"{len(folds) - 1}, or several with -m dataset.fold=0,1."
        )
    if isinstance(fold, int):
        if len(folds) != fold_count:
            raise InputError(
                f"{path} defines {len(folds)} folds, but dataset.folds={fold_count}. "
                f"Set dataset.folds={len(folds)}."
            )
        parts = list(folds[fold].items())
    else:
        parts = [("train", part) for each_fold in folds for part in each_fold.values()]
    rows = ({"case": name, "split": split_name} for split_name, part in parts for name in part)
    listed_cases = _apply_rows(path, ((f"fold {fold}", row) for row in rows), cases)
    test_cases = {case.name: case for case in cases if case.split_name == "test"}
    if overlap := sorted(test_cases.keys() & listed_cases.keys()):
        raise DataErrors(
            [f"{path} lists {name}, which is in the test set. Remove it." for name in overlap]
        )
    return _select_cases(path, cases, listed_cases | test_cases)


def _apply_rows(
    path: Path, rows: Iterable[tuple[str, Mapping[str, str]]], cases: Sequence[Case]
) -> dict[str, Case]:
    """Return the updated cases by name. Each row has its position in the file, for messages."""
    lookups = {
        "case": _CaseLookup((case.name, case) for case in cases),
        "patient": _CaseLookup(((case.patient, case) for case in cases), aliases=cases),
    }
    listed_cases: dict[str, Case] = {}
    canonical_patients: dict[str, str] = {}
    problems = []
    for position, row in rows:
        location = f"{path}, {position}"
        try:
            if empty_columns := [column for column, cell in row.items() if not cell]:
                raise InputError(f"{location}: the {empty_columns[0]} is empty. Fill it in.")
            split_name = parse_split_name(row["split"], location) if "split" in row else None
            key = "case" if "case" in row else "patient"
            for case in lookups[key].find_cases(row[key], key, location):
                patient = row.get("patient", case.patient) if key == "case" else case.patient
                patient = canonical_patients.setdefault(names.normalize_name(patient), patient)
                updated = replace(case, patient=patient, split_name=split_name or case.split_name)
                if listed_cases.setdefault(case.name, updated) != updated:
                    raise InputError(
                        f"{location}: {row[key]} is listed twice, with different values. "
                        "Splits must not overlap: keep one row."
                    )
        except InputError as error:
            problems.append(str(error))
    if problems or not listed_cases:
        raise DataErrors(problems or [f"{path} lists no cases. Add a row for each."])
    return listed_cases


def _select_cases(
    path: Path, cases: Sequence[Case], listed_cases: Mapping[str, Case]
) -> list[Case]:
    if len(listed_cases) < len(cases):
        log.warning(
            "%s lists %d of %d cases; the others are excluded.", path, len(listed_cases), len(cases)
        )
    return [listed_cases[case.name] for case in cases if case.name in listed_cases]


class _CaseLookup:
    """Finds cases by name, or by the number in the name, since spreadsheets convert 007 to 7.

    Args:
        named_cases: Pairs of a name and a case that it selects.
        aliases: Cases that their own names also select.
    """

    def __init__(
        self, named_cases: Iterable[tuple[str, Case]], aliases: Iterable[Case] = ()
    ) -> None:
        self._cases_by_name: dict[str, list[Case]] = defaultdict(list)
        self._names_by_number: dict[int, set[str]] = defaultdict(set)
        for name, case in named_cases:
            self._cases_by_name[names.normalize_name(name)].append(case)
            if match := re.fullmatch(r"\D*(\d+)", name):
                self._names_by_number[int(match[1])].add(names.normalize_name(name))
        for case in aliases:
            self._cases_by_name.setdefault(names.normalize_name(case.name), [case])

    def find_cases(self, text: str, column: str, location: str) -> list[Case]:
        *directories, file_name = re.split(r"[/\\]", names.normalize_name(text))
        stem = names.get_stem(Path(file_name))
        # The name of a case in a subdirectory starts with that directory.
        paths = ("_".join([*directories[start:], stem]) for start in range(len(directories) + 1))
        for name in (names.normalize_name(text), *paths, stem.removesuffix("_0000")):
            if name in self._cases_by_name:
                return self._cases_by_name[name]
        match = re.fullmatch(r"(\d+)(\.0+)?", text)
        candidates = sorted(self._names_by_number[int(match[1])]) if match else []
        if len(candidates) == 1:
            return self._cases_by_name[candidates[0]]
        example = " or ".join(candidates or list(self._cases_by_name)[:1])
        raise InputError(
            f"{location}: there is no {column} {text!r}. Expected a name such as {example}."
        )
