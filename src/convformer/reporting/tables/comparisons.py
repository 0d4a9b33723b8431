"""Tables of Dice gains over the baseline, with confidence intervals and significance tests."""

import math

from convformer.registry import uses_attention
from convformer.reporting.metrics import DICE
from convformer.reporting.results.group import RunGroup
from convformer.reporting.results.paper import PROPOSED_FIX
from convformer.reporting.results.study import Study
from convformer.reporting.results.variant import BASELINE_FIX, CONTROL_FIX
from convformer.reporting.statistics import Interval, compute_confidence_interval
from convformer.reporting.tables.cells import (
    compare_with_paper,
    compute_marked_dice_cell,
    create_row,
    get_cost_cells,
)
from convformer.reporting.tables.notes import (
    build_paper_notes,
    create_study_table,
    describe_baseline,
)
from convformer.reporting.tables.table import Cell, Number, Row, Table

_INTERVAL_NOTE = (
    "Intervals include the variation over patients and, where there are several runs, over seeds."
)
_TEST_NOTE = (
    "p over patients (Wilcoxon) holds for these trained models; p over seeds (Welch) asks whether "
    "retraining would keep the gain. Both are Holm-corrected over all comparisons on this data."
)


def build_statistics_table(study: Study) -> Table:
    """Return each row's Dice and gain in percent, with intervals, p-values and the paper's Dice."""
    groups, rows = list(study.groups.values()), []
    for group in groups:
        row = _compute_gain_row(group)
        rows.append(row | compare_with_paper(study, group, row["Dice"]))
    notes = [*_build_test_notes(study), *build_paper_notes(study)]
    return create_study_table("Gains and their tests", study, groups, rows, [DICE], notes)


def build_controls_table(study: Study) -> Table:
    """Return the gains of the ablations, with their cost.

    The reference rows are each ablated backbone with no fix and with the paper's fix, and the
    backbones without attention. The table is empty if the study has no ablation other than α.
    """
    ablations = [group.variant for group in study.ablations if not group.variant.is_alpha_variant]
    ablations += [variant for variant in study.groups if variant.fix == CONTROL_FIX]
    backbones = {variant.backbone for variant in ablations}
    protocols = {variant.protocol for variant in ablations}
    groups = [
        group
        for variant, group in study.groups.items()
        if variant.protocol in protocols
        and not variant.is_alpha_variant
        and (variant.backbone in backbones or not uses_attention(variant.backbone))
        and (variant.changes or variant.fix in (BASELINE_FIX, PROPOSED_FIX, CONTROL_FIX))
    ]
    rows = [_compute_gain_row(group) | get_cost_cells(group) for group in groups]
    return create_study_table("Controls", study, groups, rows, [DICE], _build_test_notes(study))


def _build_test_notes(study: Study) -> list[str]:
    groups = study.groups.values()
    if not any(group.comparison for group in groups):
        return [_INTERVAL_NOTE]
    notes = [describe_baseline(study), _INTERVAL_NOTE, _TEST_NOTE]
    if any(group.lacks_cases for group in [*groups, *filter(None, [study.baseline])]):
        notes.append("A gain is measured on the patients that both rows have scored.")
    return notes


def _compute_gain_row(group: RunGroup) -> Row:
    comparison = group.comparison
    interval = compute_confidence_interval(group.get_sample()) if group.finished_results else None
    gain_interval = comparison.confidence_interval if comparison else None
    return create_row(group) | {
        "Runs": group.format_run_counts(),
        "Dice": compute_marked_dice_cell(group),
        "95% interval": _format_interval(interval, ".2f"),
        "Gain": Number(100 * comparison.gain, format_spec="+.2f") if comparison else None,
        "Gain's interval": _format_interval(gain_interval, "+.2f"),
        "p, patients": _format_p_value(comparison.patient_p_value) if comparison else None,
        "p, seeds": _format_p_value(comparison.seed_p_value) if comparison else None,
    }


def _format_p_value(p_value: float) -> Cell:
    return None if math.isnan(p_value) else Number(p_value, format_spec=".2g")


def _format_interval(bounds: Interval | None, format_spec: str) -> Cell:
    """Format bounds in 0–1 as percentages; return None if they are undefined."""
    if bounds is None or math.isnan(bounds[0]):
        return None
    return f"[{100 * bounds[0]:{format_spec}}, {100 * bounds[1]:{format_spec}}]"
