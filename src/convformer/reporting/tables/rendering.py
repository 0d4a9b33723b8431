"""Tables as Markdown and CSV. Text is escaped, so that it is never read as markup."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from tabulate import tabulate

from convformer.reporting.tables.table import Number, Row, Table

# An underscore inside a word is not markup, so names such as hd_row need no escape.
_MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])")


def format_markdown(tables: Sequence[Table]) -> str:
    """Return each table as a heading, a pipe table and one paragraph for each note."""
    blocks = []
    for table in tables:
        blocks += [f"### {escape_markdown(table.caption)}", format_pipe_table(table)]
        blocks += map(escape_markdown, table.notes + table.legend)
    return "\n\n".join(blocks) + "\n"


def format_pipe_table(table: Table) -> str:
    """Return the header and the rows in Markdown, without the caption and the notes."""
    return tabulate(
        [list(map(escape_markdown, row)) for row in table.format_rows()],
        headers=list(map(escape_markdown, table.columns)),
        tablefmt="pipe",
        colalign=["right" if table.is_numeric(column) else "left" for column in table.columns],
        disable_numparse=True,
    )


def convert_to_csv_rows(tables: Sequence[Table]) -> list[list[Any]]:
    """Return a header and the rows of all `tables`, for `write_csv`.

    Each standard deviation has its own column. The last two columns hold each table's subtitle
    and its notes.
    """
    records = []
    for table in tables:
        shared_cells = {"Setting": table.subtitle or None, "Notes": " ".join(table.notes) or None}
        records += [_convert_to_csv_record(row) | shared_cells for row in table.rows]
    columns = dict.fromkeys(column for table in tables for column in table.columns)
    names = [*(name for column in columns for name in (column, f"{column} sd")), "Setting", "Notes"]
    header = [name for name in names if any(record.get(name) is not None for record in records)]
    return [header, *([record.get(name) for name in header] for record in records)]


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with a backslash before each character that is markup."""
    return _MARKDOWN_SPECIAL_CHARACTERS.sub(r"\\\g<0>", " ".join(text.split()))


def _convert_to_csv_record(row: Row) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for column, cell in row.items():
        if not isinstance(cell, Number):
            record[column] = cell
        elif not math.isnan(cell.value):
            record[column] = Decimal(f"{cell.value:{cell.format_spec}}")
            if cell.has_standard_deviation:
                record[f"{column} sd"] = Decimal(cell.format_standard_deviation())
    return record
