"""Cells that several tables share."""

from dataclasses import replace
from typing import Literal

from convformer.reporting.metrics import DICE, Metric
from convformer.reporting.results import paper
from convformer.reporting.results.group import RunGroup
from convformer.reporting.results.study import Study
from convformer.reporting.statistics import CONFIDENCE_LEVEL, MetricSample
from convformer.reporting.tables.table import Cell, Number, Row

INCOMPLETE_COLUMN = "Incomplete"


def create_row(group: RunGroup) -> Row:
    """Return the first cells of a group's row: its label and, if runs are missing, their count."""
    return {"Method": group.variant.label, INCOMPLETE_COLUMN: group.completeness}


def compute_mean_cell(
    group: RunGroup | None, metric: Metric = DICE, sample: MetricSample | None = None
) -> Cell:
    """Return a metric's mean and standard deviation over replicates.

    Args:
        group: The runs to average. None gives "missing", and a group without scores gives the
            status of its first run. If a run's score file lacks `metric`, the cell is None.
        metric: The metric.
        sample: A subset of the group's values of `metric`; None for all of them.
    """
    if group is None or not group.finished_results:
        return group.results[0].status if group else "missing"
    if metric.needs_extended_scores and not group.has_extended_scores:
        return None
    sample = sample or group.get_sample(metric)
    scale_factor, deviation = 100 if metric.is_fraction else 1, sample.standard_deviation
    return Number(
        scale_factor * sample.mean,
        None if deviation is None else scale_factor * deviation,
        direction=0 if group.lacks_cases else 1 if metric.is_fraction else -1,
    )


def compute_marked_dice_cell(group: RunGroup | None) -> Cell:
    """Return the mean Dice, with a mark if it differs significantly from the baseline's."""
    cell = compute_mean_cell(group)
    return replace(cell, mark=_select_mark(group)) if group and isinstance(cell, Number) else cell


def compute_class_cells(
    study: Study, group: RunGroup | None, prefix: str, sample: MetricSample | None = None
) -> Row:
    """Return each class's Dice as `compute_mean_cell` does, if there are several classes."""
    sample = sample or (group.get_sample() if group else None)
    return {
        f"{prefix} {name}": compute_mean_cell(group, DICE, sample and sample.select_class(name))
        for name in (study.class_names if len(study.class_names) > 1 else ())
    }


def compare_with_paper(
    study: Study, group: RunGroup, measured: Cell, metric: str = "dice", column: str = "Paper"
) -> Row:
    """Return the paper's score under `column`, and `measured` minus it under "Difference".

    The difference is None unless `paper.is_comparable(study, group)`.
    """
    published = paper.get_published_score(study, group.variant, metric)
    if published is None:
        return {column: None, "Difference": None}
    difference = None
    if paper.is_comparable(study, group) and isinstance(measured, Number):
        difference = Number(measured.value - published, format_spec="+.2f")
    return {column: Number(published), "Difference": difference}


def get_cost_cells(group: RunGroup) -> Row:
    """Return the parameter count in millions and the GFLOPs per slice, if they were recorded."""
    record = group.record
    return {
        "Parameters M": None if record.parameters is None else Number(record.parameters / 1e6),
        "GFLOPs": None if record.flops is None else Number(record.flops / 1e9),
    }


def _select_mark(group: RunGroup) -> Literal["", "*", "†"]:
    if (comparison := group.comparison) is None or group.lacks_cases:
        return ""
    lower, upper = comparison.confidence_interval
    if comparison.patient_p_value >= 1 - CONFIDENCE_LEVEL or not lower * upper > 0:
        return ""
    return "*" if comparison.has_replicates else "†"
