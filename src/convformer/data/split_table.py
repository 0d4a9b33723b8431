"""Reading the case, patient and split columns of a CSV, without dropping one that matters."""

import csv
import io
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from convformer.data.names import normalize_name
from convformer.data.splits import find_split_name
from convformer.errors import InputError

log = logging.getLogger(__name__)

_ID_SUFFIX = r"s?(id|identifier|name|number|no|nr|code|path)?"
# The headers of each role, without case and punctuation. An earlier pattern takes precedence.
_HEADER_PATTERNS = {
    "case": [f"{noun}{_ID_SUFFIX}" for noun in ("case", "image", "file", "scan")],
    "patient": [f"{noun}{_ID_SUFFIX}" for noun in ("patient", "subject", "person", "participant")],
    "split": ["split(name)?", "set", "subset", "partition", "k?fold"],
}
_DESCRIPTIVE_HEADER = re.compile(
    r"(notes?|comments?|remarks?|description|age|sex|gender|diagnosis|label|class|date|modality"
    r"|site|cent(er|re)|hospital|scanner|vendor|manufacturer)"
)


class Table(NamedTuple):
    """The header's cells, and each data row's cells by line number."""

    header: list[str]
    rows: dict[int, list[str]]


def read_split_rows(path: Path) -> dict[int, dict[str, str]]:
    """Return each data row's cells by role ("case", "patient" or "split"), by line number.

    Raises:
        InputError: If the file is unreadable, has no header row, or has a further column that may
            also assign patients or splits.
    """
    description = "two or three of the columns case, patient and split"
    table = read_table(path, lambda row: len(_match_header(row)) >= 2, description)
    return assign_roles(path, table)


def assign_roles(
    path: Path, table: Table, skipped_indices: Collection[int] = ()
) -> dict[int, dict[str, str]]:
    """Return the result of `read_split_rows` for the columns that are not in `skipped_indices`.

    Raises:
        InputError: If a column without a role may also assign patients or splits.
    """
    header, rows = table
    columns = [
        ("",) * len(column) if index in skipped_indices else column
        for index, column in enumerate(zip_longest(header, *rows.values(), fillvalue=""))
    ]
    indices = _match_header([column[0] for column in columns])
    for index, column in enumerate(columns):
        if index not in indices.values() and _has_split_names(column[1:]):
            indices.setdefault("split", index)
    used_columns = {role: columns[index][1:] for role, index in indices.items()}
    for index, (title, *cells) in enumerate(columns):
        if index in indices.values() or not any(cells):
            continue
        label = repr(title) if title else f"{index + 1}, which has no header,"
        if problem := _find_column_problem(title, cells, used_columns):
            raise InputError(f"{path}: the column {label} {problem}")
        log.info("%s: the column %s assigns no patients or splits", path, label)
    return {
        line_number: {role: cells[row_index] for role, cells in used_columns.items()}
        for row_index, line_number in enumerate(rows)
    }


def read_table(path: Path, is_header: Callable[[list[str]], bool], description: str) -> Table:
    """Read a CSV from its first row that satisfies `is_header`, with any usual delimiter.

    Raises:
        InputError: If it is unreadable or has no such row. `description` names the columns.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = ([cell.strip() for cell in row] for row in reader)
            if header := next((row for row in rows if is_header(row)), None):
                keys = list(map(normalize_header, header))
                numbered_rows = ((reader.line_num, row) for row in rows if any(row))
                data_rows = {
                    line_number: row
                    for line_number, row in numbered_rows
                    if not row[0].startswith("#") and list(map(normalize_header, row)) != keys
                }
                return Table(header, data_rows)
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"Cannot read {path} ({error}). It must be a CSV in UTF-8.") from None
    raise InputError(f"{path} has no header row. It must be a UTF-8 CSV with {description}.")


def normalize_header(title: str) -> str:
    """Return a header in lower case, without punctuation and spaces."""
    return re.sub(r"[\W_]", "", normalize_name(title))


def _match_header(header: Sequence[str]) -> dict[str, int]:
    """The index of the column that has each role."""
    keys = list(map(normalize_header, header))
    indices: dict[str, int] = {}
    for role, patterns in _HEADER_PATTERNS.items():
        for pattern in patterns:
            matches = [index for index, key in enumerate(keys) if re.fullmatch(pattern, key)]
            if matches:
                indices.setdefault(role, min(matches, key=lambda index: len(keys[index])))
    return indices


def _has_split_names(cells: Sequence[str]) -> bool:
    return 2 * sum(bool(find_split_name(cell)) for cell in cells) > len(cells)


def _find_column_problem(
    title: str, cells: Sequence[str], used_columns: Mapping[str, Sequence[str]]
) -> str | None:
    """The reason why an unused column cannot be ignored, if there is one."""
    roles = _match_header([title])
    if "split" in roles or _has_split_names(cells):
        if list(map(find_split_name, cells)) == list(map(find_split_name, used_columns["split"])):
            return None
        return "is a second split column, with other values. Delete one of the two."
    values = [normalize_name(cell) for cell in cells if cell]
    if len(set(values)) == len(values):  # it groups no rows
        return None
    if "patient" in roles:
        pairs = zip(cells, used_columns["patient"], strict=True)
        if len({tuple(map(normalize_name, pair)) for pair in pairs if pair[0]}) == len(set(values)):
            return None
        return "is a second patient column, which joins other rows. Delete one of the two."
    missing_roles = [role for role in ("patient", "split") if role not in used_columns]
    if not missing_roles or _DESCRIPTIVE_HEADER.fullmatch(normalize_header(title)):
        return None
    role = missing_roles[0]
    return f"may hold the {role} of each case. If so, rename it to {role}; otherwise delete it."
