"""Tables of mean scores: overall, and by class, cardiac phase, diagnosis and fold."""

from collections.abc import Sequence

import numpy as np

from convformer.reporting.metrics import DICE, METRICS, Metric
from convformer.reporting.results import paper
from convformer.reporting.results.group import RunGroup
from convformer.reporting.results.study import Study
from convformer.reporting.statistics import MetricSample
from convformer.reporting.tables.cells import (
    compare_with_paper,
    compute_class_cells,
    compute_mean_cell,
    create_row,
    get_cost_cells,
)
from convformer.reporting.tables.notes import create_study_table
from convformer.reporting.tables.table import Number, Row, Table
from convformer.runs.scores import compute_defined_mean

_DETAIL_METRICS = ("hd", "hd95", "assd", "hd_row")
_CLASS_METRICS = ("dice", "hd95", "surface_dice", "sensitivity", "precision")
_PHASES = ("ED", "ES")
_DETAILS_NOTE = (
    "Empty masks are counted over all runs. With one empty, Dice is 0 and distances are the "
    "image's diagonal; with both, the case is left out. GFLOPs are for one slice."
)
_FOLDS_NOTE = "A fold's Dice is the mean over its seeds. ± is the sd over the folds."


def build_details_table(study: Study) -> Table:
    """Return each variant's distance metrics, empty-mask counts and cost."""
    names = ["thresholded_jaccard"] if study.dataset_name.lower() == "isic" else []
    rows, metrics = [], [METRICS[name] for name in (*names, *_DETAIL_METRICS)]
    for group in study.scored_groups:
        row = create_row(group)
        row |= {m.format_column(study.distance_unit): compute_mean_cell(group, m) for m in metrics}
        if paper.is_comparable(study, group):
            row |= compare_with_paper(study, group, row["hd_row"], "hd", "Paper's HD")
        empty_masks = [
            score.empty for scores in group.replicates for score in scores if score.empty
        ]
        both_empty_count = empty_masks.count("both")
        row["One empty"] = Number(len(empty_masks) - both_empty_count, format_spec=".0f")
        row["Both empty"] = Number(both_empty_count, format_spec=".0f")
        rows.append(row | get_cost_cells(group))
    return create_study_table(
        "Distances and cost", study, study.scored_groups, rows, metrics, [_DETAILS_NOTE]
    )


def build_classes_table(study: Study, metrics: Sequence[Metric]) -> Table:
    """Return a block of `metrics`, or of the default ones, for each class."""
    groups, metrics = study.scored_groups, metrics or [METRICS[name] for name in _CLASS_METRICS]
    rows = [
        {"Class": class_name, **create_row(group)}
        | {
            metric.format_column(study.distance_unit): compute_mean_cell(
                group, metric, group.get_sample(metric).select_class(class_name)
            )
            for metric in metrics
        }
        for class_name in study.class_names
        for group in groups
    ]
    return create_study_table("Scores by class", study, groups, rows, metrics, block_column="Class")


def build_phases_table(study: Study) -> Table:
    """Return Dice by cardiac phase. The table is empty if the data has no phases."""
    rows, groups = [], [group for group in study.scored_groups if group.phases]
    for group in groups:
        row = create_row(group)
        for phase in _PHASES:
            sample = MetricSample.from_scores(
                [
                    [s for s in scores if group.phases.get(s.case) == phase]
                    for scores in group.replicates
                ]
            )
            row[f"{phase} Dice"] = compute_mean_cell(group, DICE, sample)
            row |= compute_class_cells(study, group, phase, sample)
        rows.append(row)
    return create_study_table(
        "End-diastole and end-systole", study, groups, rows, [DICE], column_groups=_PHASES
    )


def build_pathology_table(study: Study) -> Table:
    """Return a block of Dice and HD95 for each diagnosis. The table is empty if there is none."""
    rows, groups, hd95 = [], study.scored_groups, METRICS["hd95"]
    for diagnosis in sorted(set(study.diagnoses.values())):
        patients = {patient for patient, name in study.diagnoses.items() if name == diagnosis}
        for group in groups:
            sample = group.get_sample().select_patients(patients)
            if not sample.patients:
                continue
            row: Row = {"Pathology": diagnosis, **create_row(group)}
            row["Patients"] = Number(len(sample.patients), format_spec="d")
            row["Dice mean"] = compute_mean_cell(group, DICE, sample)
            row |= compute_class_cells(study, group, "Dice", sample)
            row[hd95.format_column(study.distance_unit)] = compute_mean_cell(
                group, hd95, group.get_sample(hd95).select_patients(patients)
            )
            rows.append(row)
    return create_study_table(
        "Scores by pathology",
        study,
        groups,
        rows,
        [DICE, hd95],
        column_groups=["Dice"],
        block_column="Pathology",
    )


def build_folds_table(study: Study) -> Table:
    """Return each fold's Dice, and their mean and standard deviation."""
    groups = [group for group in study.scored_groups if group.fold_count]
    fold_count = max((group.fold_count or 0 for group in groups), default=0)
    rows = []
    for group in groups:
        row, means = create_row(group), []
        for fold in range(fold_count):
            row[f"Fold {fold}"] = cell = _compute_fold_cell(group, fold)
            means += [cell.value] if isinstance(cell, Number) and np.isfinite(cell.value) else []
        deviation = float(np.std(means, ddof=1)) if len(means) > 1 else None
        row["Mean"] = Number(
            compute_defined_mean(means), deviation, direction=0 if group.lacks_cases else 1
        )
        rows.append(row)
    return create_study_table("Dice by fold", study, groups, rows, [DICE], [_FOLDS_NOTE], legend=[])


def _compute_fold_cell(group: RunGroup, fold: int) -> Number | str | None:
    if fold >= (group.fold_count or 0):
        return None
    results = [result for result in group.results if result.fold == fold]
    if replicates := [result.scores for result in results if result.scores]:
        return Number(100 * MetricSample.from_scores(replicates).mean, direction=1)
    return results[0].status if results else "missing"
