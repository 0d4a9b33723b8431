"""Atomic file writes, JSON and CSV input and output, and hashing."""

import csv
import hashlib
import json
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

Record = TypeVar("Record")

_TEMPORARY_PREFIX = ".partial."

# Spreadsheets may evaluate text with these prefixes as a formula, unless an apostrophe precedes it.
# The apostrophe itself is escaped too, so that `read_csv` can undo the escaping.
_ESCAPED_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, then sync that file and rename it to `path`.

    The temporary file is hidden, unique to this call, and has the same suffix as `path`. Parent
    directories are created. If the block raises, it is removed and `path` is unchanged.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{_TEMPORARY_PREFIX}{secrets.token_hex(6)}.{path.name[-48:]}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path) -> None:
    """Remove what killed calls of `write_atomically` left in `directory`, which must be locked."""
    for path in directory.glob(f"{_TEMPORARY_PREFIX}*"):
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text, atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Write indented UTF-8 JSON, atomically."""
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    """Read UTF-8 JSON, with or without a byte order mark."""
    return json.loads(path.read_text(encoding="utf-8-sig"))


def write_json_lines(path: Path, values: Iterable[Any]) -> None:
    """Write one JSON value per line, atomically."""
    write_text(path, "".join(json.dumps(value) + "\n" for value in values))


def append_json_line(path: Path, value: Any) -> None:
    """Append one JSON value as a line, and sync the file."""
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(value) + "\n")
        file.flush()
        os.fsync(file.fileno())


def read_json_lines(path: Path, validate: Callable[[Any], Record]) -> list[Record]:
    """Read one JSON value per line. A missing file has none.

    A line is skipped if it is not JSON, as after an interrupted append, or if `validate` raises
    `ValueError` for its value.
    """
    records = []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        with suppress(ValueError):
            records.append(validate(json.loads(line)))
    return records


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """Write UTF-8 CSV, atomically. None and NaN become empty cells, and formulas are escaped."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        csv.writer(file, lineterminator="\n").writerows(map(_encode_cell, row) for row in rows)


def _encode_cell(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(_ESCAPED_PREFIXES):
        return "'" + value
    return value if value == value else None  # only NaN differs from itself


def read_csv(path: Path) -> list[dict[str, str]]:
    """Read a file written by `write_csv`, as unescaped cells by column name, without blank rows.

    Raises:
        ValueError: If there is no header, or a row's length differs from the header's.
    """
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = ([cell.removeprefix("'") for cell in row] for row in csv.reader(file))
    return [dict(zip(header, row, strict=True)) for row in rows if any(row)]


def compute_digest(value: Any) -> str:
    """Compute the hexadecimal SHA-256 of plain data, stable across processes and releases."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def compute_file_digest(path: Path) -> str:
    """Compute the hexadecimal SHA-256 of a file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
