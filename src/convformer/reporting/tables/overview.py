"""The tables in the layout of the paper's Tables 1 and 2."""

from collections.abc import Sequence
from dataclasses import replace

from convformer.reporting.metrics import DICE, METRICS, Metric
from convformer.reporting.results import paper
from convformer.reporting.results.group import RunGroup
from convformer.reporting.results.study import Study
from convformer.reporting.results.variant import ModelVariant
from convformer.reporting.tables.cells import (
    INCOMPLETE_COLUMN,
    compare_with_paper,
    compute_class_cells,
    compute_marked_dice_cell,
    compute_mean_cell,
)
from convformer.reporting.tables.notes import (
    build_legend,
    build_notes,
    build_paper_notes,
    create_study_table,
    describe_baseline,
)
from convformer.reporting.tables.table import Number, Row, Table

_DEFAULT_METRICS = (DICE, METRICS["hd"])


def build_table1s(studies: Sequence[Study], metrics: Sequence[Metric]) -> list[Table]:
    """Return the means of `metrics`, by default Dice and HD, by row and data set.

    Studies stand side by side if they share a row and are of different data sets.
    """
    study_sets: list[list[Study]] = []
    for study in studies:
        for peers in study_sets:
            is_other_data = all(peer.dataset_name != study.dataset_name for peer in peers)
            if is_other_data and any(peer.groups.keys() & study.groups.keys() for peer in peers):
                peers.append(study)
                break
        else:
            study_sets.append([study])
    tables = [_build_table1(peers, metrics or _DEFAULT_METRICS) for peers in study_sets]
    return tables[:1] + [replace(t, file_suffix=str(n)) for n, t in enumerate(tables[1:], 2)]


def build_table2(study: Study) -> Table:
    """Return Dice by α, with the paper's Dice where it has one."""
    sweeps = study.alpha_sweeps
    all_groups = [group for groups in sweeps.values() for group in groups]
    alphas = sorted({group.variant.alpha or 0 for group in all_groups})
    empty_cells: Row = {_format_alpha_column(alpha): None for alpha in alphas}
    rows: list[Row] = []
    for default_variant, groups in sweeps.items():
        cells_by_label: dict[str, Row] = {
            default_variant.label: dict.fromkeys(empty_cells, "missing")
        }
        for group in groups:
            dice = compute_mean_cell(group)
            cells: Row = {default_variant.label: dice, INCOMPLETE_COLUMN: group.completeness}
            for label, cell in (cells | compare_with_paper(study, group, dice)).items():
                column = _format_alpha_column(group.variant.alpha or 0)
                cells_by_label.setdefault(label, {})[column] = cell
        rows += [
            {"Dice": label, **empty_cells, **cells}
            for label, cells in cells_by_label.items()
            if any(cells.values())
        ]
    notes = build_paper_notes(study)
    return create_study_table(
        "Table 2", study, all_groups, rows, [DICE], notes, description="Dice by α"
    )


def _build_table1(studies: Sequence[Study], metrics: Sequence[Metric]) -> Table:
    variants = _list_variants(studies)
    shown = [(s, [s.groups[v] for v in variants if v in s.groups]) for s in studies]
    run_counts = {len(group.finished_results) for _, groups in shown for group in groups}
    shows_run_counts = len(run_counts - {0}) > 1
    rows = []
    for variant in variants:
        groups = [study.groups.get(variant) for study in studies]
        tags = dict.fromkeys(tag for group in groups if group for tag in group.variant.tags)
        row: Row = {"Method": replace(variant, tags=tuple(tags)).label}
        for study, group in zip(studies, groups, strict=True):
            cells = _compute_study_cells(study, group, metrics, shows_run_counts)
            row |= dict.fromkeys(cells) if group is None and variant.is_control else cells
        rows.append(row)
    notes, legend = build_notes(shown, metrics), build_legend(shown, metrics)
    design_labels = {study.design_label for study in studies}
    if len(design_labels) > 1:
        notes += [f"{s.dataset_label}: {s.design_label}." for s in studies if s.design_label]
    if DICE in metrics:
        compared = (study for study, groups in shown if any(group.comparison for group in groups))
        legend += dict.fromkeys(map(describe_baseline, compared))
    if METRICS["hd"] in metrics and any(map(paper.uses_paper_dataset, studies)):
        notes.append("The paper's HD is another statistic.")
    design_parts = [study.design_label.split(", ") for study in studies]
    subtitle = ", ".join(p for p in design_parts[0] if all(p in parts for parts in design_parts))
    return Table(
        "Table 1",
        subtitle,
        rows,
        notes,
        legend,
        column_groups=[study.dataset_label for study in studies],
        description="Segmentation results",
    )


def _list_variants(studies: Sequence[Study]) -> list[ModelVariant]:
    """Return the primary variants and, by default, each pair of a listed backbone and fix."""
    variants = dict.fromkeys(group.variant for study in studies for group in study.primary_groups)
    if studies[0].shows_all_rows:
        return list(variants)
    pairs = {
        (variant.backbone, variant.fix)
        for variant in variants
        if not (variant.is_external or variant.protocol or variant.is_control)
    }
    grid = {(backbone, fix) for backbone, _ in pairs for _, fix in pairs}
    listed_pairs = {(variant.backbone, variant.fix) for variant in variants}
    missing_variants = [ModelVariant(backbone, fix) for backbone, fix in grid - listed_pairs]
    return sorted([*variants, *missing_variants], key=lambda variant: variant.sort_key)


def _compute_study_cells(
    study: Study, group: RunGroup | None, metrics: Sequence[Metric], shows_run_count: bool
) -> Row:
    prefix = study.dataset_label
    cells: Row = {}
    for metric in metrics:
        column = f"{prefix} {metric.format_column(study.distance_unit)}"
        if metric is DICE:
            cells[column] = compute_marked_dice_cell(group)
            cells |= compute_class_cells(study, group, prefix)
        else:
            cells[column] = compute_mean_cell(group, metric)
    run_count = len(group.finished_results) if group and shows_run_count else 0
    cells[f"{prefix} Runs"] = Number(run_count, format_spec="d") if run_count else None
    return cells | {f"{prefix} {INCOMPLETE_COLUMN}": group.completeness if group else None}


def _format_alpha_column(alpha: float) -> str:
    return f"α={float(alpha)}"
