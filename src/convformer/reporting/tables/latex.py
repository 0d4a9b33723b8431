"""Tables as LaTeX, for pdflatex. Text is escaped, so that it is never read as markup."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import jinja2

from convformer.reporting.tables.table import StyledCell, Table

_ROWS_PER_PAGE = 40
_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"},
    **{"[": "{[}", "*": "{*}", "-": "-{}", "–": "--", "…": r"\ldots{}", "†": r"$\dagger$"},
    **{"±": r"$\pm$", "×": r"$\times$", "α": r"$\alpha$"},
    # The default font encoding, which a document that inputs a fragment may have, lacks these.
    **{character: rf"{{\fontencoding{{T1}}\selectfont {character}}}" for character in 'ÐðÞþ«»"'},
}
_MARKS = {"": "", "*": r"\rlap{$^{*}$}", "†": r"\rlap{$^{\dagger}$}"}
_INTERVAL = re.compile(r"\[[-+\d., ]+\]")


def format_latex(tables: Sequence[Table]) -> str:
    """Return a complete document with each table on its own pages."""
    floats = (_format_floats(table, table.caption, "", "\\clearpage") for table in tables)
    return _load_template("document.tex.jinja").render(floats=floats)


def format_latex_fragment(table: Table, label: str) -> str:
    r"""Return a floating table with this `\label`, for `\input`. It needs booktabs and graphicx."""
    caption = ": ".join(filter(None, [table.description or table.title, table.subtitle])) + "."
    return "% Needs \\usepackage{booktabs,graphicx}.\n" + _format_floats(table, caption, label, "")


@lru_cache(maxsize=4096)
def escape_latex(text: str) -> str:
    """Return `text` as one line of LaTeX. Characters outside Latin-1 appear as code points."""
    return "".join(map(_escape_character, " ".join(text.split())))


def _format_floats(table: Table, caption: str, label: str, separator: str) -> str:
    """Return one float for each `_ROWS_PER_PAGE` rows. The later ones repeat the number."""
    lines = [
        (index == 0, list(map(_format_cell, row)))
        for rows in table.styled_blocks
        for index, row in enumerate(rows)
    ]
    return _load_template("table.tex.jinja").render(
        table=table,
        lines=lines,
        rows_per_page=_ROWS_PER_PAGE,
        caption=caption,
        label=label,
        separator=separator,
    )


def _format_cell(cell: StyledCell) -> str:
    if not (cell.is_number or _INTERVAL.fullmatch(cell.text)):
        return escape_latex(cell.text)
    if power := re.fullmatch(r"([\d.]+)e(-\d+)", cell.text):
        return rf"${power[1]}\times10^{{{int(power[2])}}}$"
    text = cell.text.replace("-", "$-$").replace("–", "--").replace("[", "{[}")
    text = text.replace(" ± ", r"\,$\pm$\,")
    return (rf"\textbf{{{text}}}" if cell.is_best else text) + _MARKS[cell.mark]


def _escape_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    is_printable_latin1 = character.isprintable() and ord(character) < 256
    return character if is_printable_latin1 else f"{{[}}U+{ord(character):04X}]"


@cache
def _load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        # Jinja's default delimiters conflict with LaTeX's braces.
        block_start_string="<%",
        block_end_string="%>",
        variable_start_string="<<",
        variable_end_string=">>",
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["escape_latex"] = escape_latex
    return environment.get_template(name)
