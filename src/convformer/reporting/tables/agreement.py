"""The table of agreement between measurements from predicted and from true masks."""

import logging
from collections.abc import Sequence

import numpy as np

from convformer.errors import InputError
from convformer.reporting.results.agreement import (
    LIMIT_FACTOR,
    Agreement,
    collect_measurements,
    compute_agreement,
)
from convformer.reporting.results.group import RunGroup
from convformer.reporting.results.study import Study
from convformer.reporting.tables.cells import create_row
from convformer.reporting.tables.notes import create_study_table
from convformer.reporting.tables.table import Number, Row, Table

log = logging.getLogger(__name__)

_NOTE = (
    "Bias is predicted minus true, r is Pearson's correlation, and MAE is the mean absolute error. "
    f"The limits of agreement are the bias ± {LIMIT_FACTOR} sd of the differences. Each statistic "
    "is computed for each seed, or each fold that shares a test set, and then averaged."
)
_IMPOSSIBLE_GROUND_TRUTH = "Not computed: a true ejection fraction is impossible"


def build_agreement_table(study: Study) -> Table:
    """Return a block for each measurement. The table is empty if no run has stored volumes."""
    rows_by_label: dict[str, list[Row]] = {}
    groups, error_messages = [], set()
    for group in study.scored_groups:
        try:
            measurements = collect_measurements(study, group)
        except InputError as error:
            error_messages.add(str(error))
            rows_by_label.setdefault(_IMPOSSIBLE_GROUND_TRUTH, []).append(create_row(group))
            continue
        groups += [group] if measurements else []
        for label, replicates in measurements.items():
            cells = _compute_cells(group, list(map(compute_agreement, replicates)))
            rows_by_label.setdefault(label, []).append(create_row(group) | cells)
    for message in sorted(error_messages):
        log.error("No ejection fractions for %s. %s", study.dataset_label, message)
    rows: list[Row] = [
        {"Measurement": label, **row} for label, block in rows_by_label.items() for row in block
    ]
    notes = [_NOTE]
    if not all(group.has_extended_scores for group in study.scored_groups):
        notes.append("Runs that version 0.1.0 scored have no volumes, and are left out.")
    return create_study_table(
        "Agreement of measurements", study, groups, rows, notes=notes, block_column="Measurement"
    )


def _compute_cells(group: RunGroup, agreements: Sequence[Agreement]) -> Row:
    values = np.array(agreements, float)  # (replicates, fields of `Agreement`)
    _, correlation, bias, lower_limit, upper_limit, absolute_error = values.mean(0).tolist()
    deviations = values.std(0, ddof=1).tolist() if len(values) > 1 else [None] * values.shape[1]
    _, correlation_deviation, bias_deviation, _, _, error_deviation = deviations
    return {
        "n": Number(min(agreement.pair_count for agreement in agreements), format_spec="d"),
        "r": Number(correlation, correlation_deviation, ".3f", 0 if group.lacks_cases else 1),
        "Bias": Number(bias, bias_deviation, "+.2f"),
        "Lower limit": Number(lower_limit, format_spec="+.2f"),
        "Upper limit": Number(upper_limit, format_spec="+.2f"),
        "MAE": Number(absolute_error, error_deviation, direction=0 if group.lacks_cases else -1),
    }
