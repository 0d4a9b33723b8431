"""Write a report: table files, LaTeX fragments, figure files and one self-contained HTML page."""

import base64
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from convformer._version import __version__
from convformer.errors import InputError
from convformer.reporting.methods import describe_methods
from convformer.reporting.metrics import select_metrics
from convformer.reporting.options import ReportOptions
from convformer.reporting.pseudonyms import Pseudonymizer
from convformer.reporting.results.grouping import collect_studies
from convformer.reporting.results.study import Study
from convformer.reporting.tables.build import TablesByKind, build_tables
from convformer.reporting.tables.latex import escape_latex, format_latex, format_latex_fragment
from convformer.reporting.tables.rendering import (
    convert_to_csv_rows,
    escape_markdown,
    format_markdown,
)
from convformer.runs.directory import Run
from convformer.runtime.files import write_csv, write_text
from convformer.runtime.outputs import stage_outputs

log = logging.getLogger(__name__)

KEY_FILE_NAME = "report_key.csv"
PAGE_NAME = "index.html"


@dataclass(frozen=True)
class Report:
    """The result of `write_report`. `key_path` is None if the report has no pseudonym."""

    tables_by_kind: TablesByKind
    key_path: Path | None


def write_tables(runs: Sequence[Run], output_directory: Path) -> TablesByKind:
    """Write the table files of a sweep, whose runs share their parent directory, and return them.

    Only each run's `run.json` and `scores.csv` are read, and torch is not imported. If a file in
    `output_directory` cannot be replaced, a warning is logged and no file is written.
    """
    if not runs:
        return {}
    pseudonymizer = Pseudonymizer(select_key_path(runs[0].directory.parent, output_directory))
    studies, statuses = collect_studies(runs, pseudonymizer=pseudonymizer)
    tables_by_kind = build_tables(studies, statuses, pseudonymizer=pseudonymizer)
    try:
        with stage_outputs(output_directory) as staging_directory:
            _write_table_files(tables_by_kind, staging_directory)
            pseudonymizer.save_key()
    except InputError as error:
        log.warning("The tables in %s were not updated: %s", output_directory, error)
    return tables_by_kind


def write_report(
    runs: Sequence[Run], output_directory: Path, key_path: Path, options: ReportOptions
) -> Report:
    """Write the tables, the methods, the figures and `index.html`.

    Args:
        runs: The runs to report, with any status.
        output_directory: The directory to write to; it is created if necessary.
        key_path: The file that maps pseudonyms to names, outside `output_directory`.
        options: What the report shows.

    Raises:
        InputError: If an option is invalid, or if a file would be replaced that an earlier report
            did not write or that was edited since. No file of the report is then replaced.
    """
    if key_path.resolve().is_relative_to(output_directory.resolve()):
        raise InputError(
            f"--key {key_path} is inside the report {output_directory}, which would then contain "
            "the names. Choose a file outside it."
        )
    metrics = select_metrics(options.metrics)
    pseudonymizer = Pseudonymizer(key_path, is_enabled=not options.show_names)
    studies, statuses = collect_studies(runs, options, pseudonymizer)
    tables_by_kind = build_tables(studies, statuses, metrics, pseudonymizer)
    methods = {s: describe_methods(s, pseudonymizer) for s in studies if s.scored_groups}
    table_names = [f"{kind}.{suffix}" for kind in tables_by_kind for suffix in ("md", "tex", "csv")]
    planned_names = [PAGE_NAME, *table_names] if options.include_figures else []
    with stage_outputs(output_directory, planned_names) as staging_directory:
        gallery = None
        if options.include_figures:
            from convformer.reporting.figures.gallery import draw_figures  # imports torch

            gallery = draw_figures(studies, staging_directory / "figures", options, pseudonymizer)
            if gallery.collapse_tables:
                tables_by_kind["collapse"] = gallery.collapse_tables
        _write_table_files(tables_by_kind, staging_directory)
        _write_methods_files(methods, staging_directory)
        page = _load_page_template().render(
            tables_by_kind=tables_by_kind, methods=methods, gallery=gallery, version=__version__
        )
        write_text(staging_directory / PAGE_NAME, page)
        pseudonymizer.save_key()
    return Report(tables_by_kind, key_path if pseudonymizer.is_used else None)


def select_key_path(runs_directory: Path, output_directory: Path) -> Path:
    """Return a key file among the runs, which hold the names anyway, or else beside the report."""
    output_directory = output_directory.resolve()
    if runs_directory.resolve().is_relative_to(output_directory):
        return output_directory.parent / f"{output_directory.name}_{KEY_FILE_NAME}"
    return runs_directory / KEY_FILE_NAME


def _write_table_files(tables_by_kind: TablesByKind, directory: Path) -> None:
    for kind, tables in tables_by_kind.items():
        write_text(directory / f"{kind}.md", format_markdown(tables))
        write_text(directory / f"{kind}.tex", format_latex(tables))
        write_csv(directory / f"{kind}.csv", convert_to_csv_rows(tables))
        for table in tables:
            stem = "_".join(filter(None, [kind, table.file_suffix]))
            write_text(directory / f"latex/{stem}.tex", format_latex_fragment(table, f"tab:{stem}"))


def _write_methods_files(methods: dict[Study, str], directory: Path) -> None:
    blocks = []
    for study, paragraph in methods.items():
        blocks += [f"### {escape_markdown(study.title)}\n", escape_markdown(paragraph) + "\n"]
        write_text(
            directory / f"latex/methods_{study.file_prefix}.tex", escape_latex(paragraph) + "\n"
        )
    if blocks:
        write_text(directory / "methods.md", "\n".join(blocks))


def _load_page_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    environment.filters["read_base64"] = lambda path: base64.b64encode(path.read_bytes()).decode()
    return environment.get_template("page.html")
