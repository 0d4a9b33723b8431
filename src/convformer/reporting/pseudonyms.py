"""Pseudonyms for the text that can identify a patient or a computer, and their key file."""

import json
import re
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

from convformer.errors import InputError
from convformer.runtime.files import read_csv, write_csv

KEY_COLUMNS = ("pseudonym", "name")
_MIN_SUBSTRING_LENGTH = 4  # a shorter name, such as "Li", occurs inside unrelated words
_WORD_OR_LONG_NUMBER = re.compile(r"[^\W\d_]{2,}|\d[\d.]{2,}\d")
# A label may contain a slash, as in "2D/3D". A setting may not, nor may it end in a file extension.
_PATH_IN_LABEL = re.compile(r"(?<![\w)])[/\\]\w|\b[A-Za-z]:[/\\]")
_PATH_OR_PATTERN_IN_SETTING = re.compile(r'[/\\(*?|^$]|\.[A-Za-z][A-Za-z0-9]{0,4}"')
_PUBLIC_KEYS = ("dataset.classes", "dataset.normalization")
_DIGEST = re.compile(r"[0-9a-f]{16}")


class Pseudonymizer:
    """Replaces private text by pseudonyms, which are numbered in order of first use.

    A pseudonym that the key file already lists keeps its meaning, so the file also resolves
    earlier reports.

    Args:
        key_path: The CSV file that maps pseudonyms to names; None keeps them only in memory.
        is_enabled: With False, every method returns its text unchanged.

    Raises:
        InputError: If `key_path` exists and is not a key file.
    """

    def __init__(self, key_path: Path | None = None, is_enabled: bool = True) -> None:
        self.key_path, self.is_enabled = key_path, is_enabled
        self._stored_rows = self._read_key()
        self._names = {row["pseudonym"]: row["name"] for row in self._stored_rows}
        self._private_names: set[str] = set()
        self.is_used = False

    def add_private_names(self, names: Iterable[str]) -> None:
        """Declare case and patient names, which `filter_label` and `filter_setting` detect."""
        self._private_names |= set(map(str.casefold, names))

    def replace_name(self, kind: str, name: str) -> str:
        """Return the pseudonym of `name`: `kind` and a number, such as "Case 1"."""
        if not self.is_enabled:
            return name
        self.is_used = True
        candidates = (f"{kind} {number}" for number in count(1))
        return next(key for key in candidates if self._names.setdefault(key, name) == name)

    def filter_label(self, label: str) -> str:
        """Return a user's label for a row, or its pseudonym if it has a name or a path."""
        is_private = _PATH_IN_LABEL.search(label) or self._contains_name(label)
        return self.replace_name("Label", label) if is_private else label

    def filter_setting(self, dotted_key: str, value: Any) -> str:
        """Return a setting's value as text, or its pseudonym if it can hold a name or a path."""
        text = str(value)
        if isinstance(value, int | float | None) or _DIGEST.fullmatch(text):
            return text
        serialized = json.dumps(value, ensure_ascii=False)
        selects_cases = dotted_key.startswith("dataset.") and dotted_key not in _PUBLIC_KEYS
        is_private = (
            (selects_cases and '"' in serialized)  # any text can name a patient who was excluded
            or _PATH_OR_PATTERN_IN_SETTING.search(serialized)
            or self._contains_name(text)
        )
        return self.replace_name("Value", text) if is_private else text

    def save_key(self) -> None:
        """Add the new pseudonyms to the key file, and keep its other rows and columns.

        Raises:
            InputError: If the file has changed since it was read, or cannot be written.
        """
        stored_pseudonyms = {row["pseudonym"] for row in self._stored_rows}
        new_rows = [
            dict(zip(KEY_COLUMNS, item, strict=True))
            for item in self._names.items()
            if item[0] not in stored_pseudonyms
        ]
        if not (self.key_path and new_rows):
            return
        if self._read_key() != self._stored_rows:
            raise InputError(f"{self.key_path} changed during the report. Rerun the command.")
        rows = self._stored_rows + new_rows
        try:
            write_csv(self.key_path, [list(rows[0]), *(list(map(r.get, rows[0])) for r in rows)])
        except OSError as error:
            raise InputError(
                f"Cannot write {self.key_path} ({error.strerror}). Choose another file with --key."
            ) from error
        self._stored_rows = self._read_key()

    def _contains_name(self, text: str) -> bool:
        """A short or numeric name counts only as a whole word, so "0001" is not in "0.0001"."""
        folded_text = text.casefold()
        words = _WORD_OR_LONG_NUMBER.findall(folded_text)
        return any(
            name in words or (len(name) >= _MIN_SUBSTRING_LENGTH and not name.isdigit())
            for name in self._private_names
            if name in folded_text
        )

    def _read_key(self) -> list[dict[str, str]]:
        if not (self.is_enabled and self.key_path and self.key_path.exists()):
            return []
        try:
            rows = read_csv(self.key_path)
        except ValueError:
            rows = []
        if not rows or not rows[0].keys() >= set(KEY_COLUMNS):
            raise InputError(
                f"{self.key_path} is not a comma-separated UTF-8 file with the columns "
                f"{' and '.join(KEY_COLUMNS)}. Restore it, or choose another file with --key."
            )
        return rows
