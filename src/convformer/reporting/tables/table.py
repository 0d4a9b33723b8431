"""The format-independent contents of a table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Number:
    """A numeric cell, shown as "value ± standard deviation", or as "–" if `value` is NaN.

    Attributes:
        value: The number.
        standard_deviation: Its standard deviation over replicates or folds.
        format_spec: The format of `value`.
        direction: 1 if the column's highest value is the best, -1 if the lowest is, and 0 if this
            cell does not compete.
        mark: The significance mark in LaTeX and HTML.
    """

    value: float
    standard_deviation: float | None = None
    format_spec: str = ".2f"
    direction: Literal[-1, 0, 1] = 0
    mark: Literal["", "*", "†"] = ""

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "–"
        suffix = f" ± {self.format_standard_deviation()}" if self.has_standard_deviation else ""
        return f"{self.value:{self.format_spec}}{suffix}"

    @property
    def has_standard_deviation(self) -> bool:
        """Whether `standard_deviation` is neither None nor NaN."""
        return self.standard_deviation is not None and not math.isnan(self.standard_deviation)

    def format_standard_deviation(self) -> str:
        """Return `standard_deviation` with the precision of `value`."""
        return f"{self.standard_deviation:{self.format_spec.lstrip('+')}}"


Cell = str | Number | None
Row = dict[str, Cell]


class StyledCell(NamedTuple):
    """A cell for the formats that have typography. `text` is not escaped."""

    text: str
    is_number: bool
    is_best: bool
    mark: str


@dataclass(frozen=True)
class Table:
    """One table of a report.

    Attributes:
        title: The table's name.
        subtitle: The data, scale, recipe and design; the "Setting" column in CSV.
        rows: Each row's cells by column name. A cell that is absent or None is empty.
        notes: Definitions that apply to every row. All formats show them.
        legend: Notes on the layout and on single rows, whose content CSV has in columns.
        column_groups: Prefixes of column names, each of which becomes a spanning header.
        block_column: The first column, if consecutive rows that are equal in it form a block.
            Each block has its own best values.
        file_suffix: Distinguishes the table's LaTeX fragment from others of its kind.
        description: Replaces `title` in a LaTeX fragment, which numbers its tables itself.
    """

    title: str
    subtitle: str
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    legend: list[str] = field(default_factory=list)
    column_groups: Sequence[str] = ()
    block_column: str = ""
    file_suffix: str = ""
    description: str = ""

    @cached_property
    def columns(self) -> list[str]:
        """The names of the non-empty columns, in order of first occurrence."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]

    @property
    def caption(self) -> str:
        """The title and the subtitle."""
        return ": ".join(filter(None, [self.title, self.subtitle]))

    @cached_property
    def header_groups(self) -> list[tuple[str, list[str]]]:
        """Each spanning header, or "" for none, with the names of its columns without it."""

        def find_group(column: str) -> str:
            matches = (group for group in self.column_groups if column.startswith(f"{group} "))
            return max(matches, key=len, default="")

        return [
            (group, [column.removeprefix(f"{group} ") for column in columns])
            for group, columns in groupby(self.columns, find_group)
        ]

    @cached_property
    def styled_blocks(self) -> list[list[list[StyledCell]]]:
        """The rows of each block, with the best value of each column marked."""
        blocks = (list(rows) for _, rows in groupby(self.rows, lambda r: r.get(self.block_column)))
        return [
            list(map(list, zip(*(_style_column(rows, name) for name in self.columns), strict=True)))
            for rows in blocks
        ]

    @property
    def styled_notes(self) -> list[str]:
        """The notes and the legend, and the meaning of each style in `styled_blocks`."""
        cells = [cell for rows in self.styled_blocks for row in rows for cell in row]
        marks = {cell.mark for cell in cells}
        notes = [*self.notes, *self.legend]
        if any(cell.is_best for cell in cells):
            notes.append("The best values are bold.")
        return notes + [f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in marks]

    def is_numeric(self, column: str) -> bool:
        """Whether `column` contains a `Number`."""
        return any(isinstance(row.get(column), Number) for row in self.rows)

    def format_rows(self) -> list[list[str]]:
        """Return the cells as unescaped text, in the order of `columns`."""
        return [[str(row.get(column) or "") for column in self.columns] for row in self.rows]


_MARKS = {
    "*": "Differs from its baseline over patients (corrected p < 0.05) and over seeds (the gain's "
    "95% interval excludes 0).",
    "†": "Differs from its baseline over patients (corrected p < 0.05); with one run each, the "
    "variation over seeds is unknown.",
}


def _style_column(rows: Sequence[Row], column: str) -> list[StyledCell]:
    """Values that are equal as displayed tie. A value without a competitor is not the best."""
    cells = [row.get(column) for row in rows]
    ranks = {
        index: cell.direction * float(f"{cell.value:{cell.format_spec}}")
        for index, cell in enumerate(cells)
        if isinstance(cell, Number) and cell.direction and not math.isnan(cell.value)
    }
    best_rank = max(ranks.values()) if len(ranks) > 1 else math.nan
    return [
        StyledCell(str(cell), True, ranks.get(index) == best_rank, cell.mark)
        if isinstance(cell, Number)
        else StyledCell(cell or "", False, False, "")
        for index, cell in enumerate(cells)
    ]
