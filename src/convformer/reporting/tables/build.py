"""Build all tables that need only `run.json` and the score files."""

from collections.abc import Sequence
from dataclasses import replace

from convformer.reporting.metrics import Metric
from convformer.reporting.pseudonyms import Pseudonymizer
from convformer.reporting.results.discovery import RunStatus
from convformer.reporting.results.study import Study
from convformer.reporting.tables.agreement import build_agreement_table
from convformer.reporting.tables.comparisons import build_controls_table, build_statistics_table
from convformer.reporting.tables.overview import build_table1s, build_table2
from convformer.reporting.tables.statuses import build_runs_table, describe_left_out_runs
from convformer.reporting.tables.summaries import (
    build_classes_table,
    build_details_table,
    build_folds_table,
    build_pathology_table,
    build_phases_table,
)
from convformer.reporting.tables.table import Table

TablesByKind = dict[str, list[Table]]


def build_tables(
    studies: Sequence[Study],
    statuses: Sequence[RunStatus],
    metrics: Sequence[Metric] = (),
    pseudonymizer: Pseudonymizer | None = None,
) -> TablesByKind:
    """Return the non-empty tables by kind, which is also the stem of their file names.

    Args:
        studies: The first result of `collect_studies`.
        statuses: Its second result.
        metrics: The metrics of `table1` and `classes`; empty for their defaults.
        pseudonymizer: The one that `collect_studies` used.
    """
    left_out_notes = describe_left_out_runs(statuses)
    tables_by_kind = {
        "table1": [
            replace(table, legend=table.legend + left_out_notes)
            for table in build_table1s(studies, metrics)
        ],
        "table2": list(map(build_table2, studies)),
        "controls": list(map(build_controls_table, studies)),
        "folds": list(map(build_folds_table, studies)),
        "statistics": list(map(build_statistics_table, studies)),
        "classes": [build_classes_table(study, metrics) for study in studies],
        "details": list(map(build_details_table, studies)),
        "phases": list(map(build_phases_table, studies)),
        "pathology": list(map(build_pathology_table, studies)),
        "agreement": list(map(build_agreement_table, studies)),
        "runs": [build_runs_table(statuses, pseudonymizer or Pseudonymizer())],
    }
    return {
        kind: non_empty_tables
        for kind, tables in tables_by_kind.items()
        if (non_empty_tables := [table for table in tables if table.rows])
    }
