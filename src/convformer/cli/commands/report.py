"""`convformer report`: tables, figures and an HTML page from a directory of runs."""

import argparse

from convformer.errors import InputError
from convformer.reporting.options import ReportOptions
from convformer.reporting.report import PAGE_NAME, select_key_path, write_report
from convformer.reporting.results.discovery import find_runs
from convformer.reporting.tables.build import TablesByKind
from convformer.reporting.tables.rendering import format_markdown


def run_command(arguments: argparse.Namespace) -> None:
    """Write the report of every run under `arguments.directory`, and print its main tables.

    Raises:
        InputError: If the directory contains no run.
    """
    runs = find_runs(arguments.directory)
    if not runs:
        raise InputError(
            f"There are no runs under {arguments.directory}: no subdirectory has a run.json. "
            "Pass the output_root that was used for training."
        )
    options = ReportOptions(
        split=arguments.split,
        baseline=arguments.baseline,
        metrics=" ".join(arguments.metrics).replace(",", " ").split(),
        rows=arguments.rows,
        dataset_names=arguments.dataset_name,
        include_figures=not arguments.tables_only,
        show_names=arguments.show_names,
        show_scans=arguments.show_scans,
    )
    output_directory = arguments.out or arguments.directory / "report"
    key_path = arguments.key or select_key_path(arguments.directory, output_directory)
    report = write_report(runs, output_directory, key_path, options)
    tables = report.tables_by_kind
    print(format_markdown([t for kind in _select_kinds(tables, options) for t in tables[kind]]))
    if "table1" not in tables and options.split == "test":
        print("No run has test scores. --split validation reports the validation scores.")
    if options.include_figures and (output_directory / "figures").is_dir():
        print(f"Figures and overlays: {output_directory / 'figures'}")
    if report.key_path:
        print(f"Key to the pseudonyms, not for sharing: {report.key_path}")
    print(f"Report: {output_directory / PAGE_NAME}")


def _select_kinds(tables: TablesByKind, options: ReportOptions) -> list[str]:
    """Select Table 1 and the folds, and the statistics if they have a row or a test to add."""
    if "table1" not in tables:
        return ["runs"]
    table1_labels, all_labels = (
        {row["Method"] for table in tables[kind] for row in table.rows}
        for kind in ("table1", "statistics")
    )
    kinds: list[str] = [kind for kind in ("table1", "folds") if kind in tables]
    return [*kinds, "statistics"] if options.baseline or all_labels - table1_labels else kinds
