"""The notes that say what a table's numbers are: their definitions, data and design."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from convformer.reporting.metrics import Metric
from convformer.reporting.results import paper
from convformer.reporting.results.group import RunGroup
from convformer.reporting.results.study import Study
from convformer.reporting.tables.table import Row, Table
from convformer.runs.scores import Score

DATASET_NOTES = {
    "phantom": "The phantom is generated data: its scores say nothing about real scans.",
    "ich": "This ICH data is not the paper's private set, so the scores cannot be compared with "
    "the paper's.",
}
_VALIDATION_NOTE = "These are validation scores, for choosing settings and not for reporting."

StudyGroups = Sequence[tuple[Study, Sequence[RunGroup]]]


def create_study_table(
    title: str,
    study: Study,
    groups: Sequence[RunGroup],
    rows: list[Row],
    metrics: Iterable[Metric] = (),
    notes: Sequence[str] = (),
    **fields: Any,
) -> Table:
    """Return a table of one study, with the notes that its data and its rows need.

    Args:
        title: The table's name.
        study: The study.
        groups: The groups that the table shows.
        rows: The table's rows.
        metrics: The metrics that the table shows.
        notes: Further notes, which follow the shared ones.
        **fields: Further fields of `Table`.
    """
    shown, metrics = [(study, groups)], list(metrics)
    all_notes = [*build_notes(shown, metrics), *notes]
    fields = {"legend": build_legend(shown, metrics), "file_suffix": study.file_prefix} | fields
    return Table(title, study.title, rows, all_notes, **fields)


def build_notes(shown: StudyGroups, metrics: Sequence[Metric]) -> list[str]:
    """Return the metrics' definitions, and each study's limitations, design and settings."""
    notes = [metric.definition for metric in metrics]
    for study, groups in shown:
        notes += filter(None, [DATASET_NOTES.get(study.dataset_name.lower())])
        notes += [_VALIDATION_NOTE] if study.split == "validation" else []
        prefix = f"{study.dataset_label}: " if len(shown) > 1 else ""
        notes += (prefix + note for note in _describe_design(study, groups))
    return list(dict.fromkeys(notes))


def build_legend(shown: StudyGroups, metrics: Sequence[Metric] = ()) -> list[str]:
    """Return the meaning of ±, and notes on the rows that lack runs or metrics."""
    pairs = [(study, group) for study, groups in shown for group in groups]
    replicated_groups = [group for _, group in pairs if len(group.replicates) > 1]
    has_fold_replicates = any(g.fold_count and not g.pools_folds for g in replicated_groups)
    unit = "runs: seeds, and folds that share a test set" if has_fold_replicates else "seeds"
    legend = [f"± is the sd over {unit}."] if replicated_groups else []
    legend += [
        f"{group.variant.label} on {study.dataset_label} rests on "
        f"{group.completeness.replace('folds', 'runs')}."
        for study, group in pairs
        if group.completeness
    ]
    needs_extended_scores = any(metric.needs_extended_scores for metric in metrics)
    if needs_extended_scores and not all(group.has_extended_scores for _, group in pairs):
        legend.append(
            "Runs that version 0.1.0 scored lack surface Dice, sensitivity and precision."
        )
    return legend


def describe_baseline(study: Study) -> str:
    """Return a sentence that names the rows' baseline."""
    if study.baseline:
        return f"The baseline is {study.baseline.variant.label}."
    return "A model's baseline is its backbone without a fix."


def build_paper_notes(study: Study) -> list[str]:
    """Return a note on how the paper's setup differs, if the tables show the paper's scores."""
    if not any(paper.get_published_score(study, variant) for variant in study.groups):
        return []
    if all(paper.is_comparable(study, group) for group in study.groups.values()):
        return ["The paper's figures come from 400 epochs on its own, unpublished split."]
    return [
        "The paper's figures are for orientation only: they come from models of scale=paper, "
        "400 epochs and its own split."
    ]


def describe_folds(study: Study, groups: Sequence[RunGroup]) -> Iterator[str]:
    """Yield a sentence for each use of folds among `groups`."""
    for fold_count in sorted({group.fold_count for group in groups if group.fold_count}):
        start = f"The {fold_count}-fold cross-validation"
        if not study.pools_folds:
            yield (
                f"{start} varies only the training and validation patients: its folds are "
                "repeats on the same test cases."
            )
        elif any(_has_repeated_cases(scores) for group in groups for scores in group.replicates):
            yield f"{start} pools its folds' {study.split} cases, which overlap."
        else:
            yield f"{start} pools its folds' {study.split} cases, which do not overlap."
    trained_records = (group.record for group in groups if not group.variant.is_external)
    if any(record.settings["dataset"].get("fold") == "all" for record in trained_records):
        yield "A run with fold=all trains on all but the test patients, and keeps its last epoch."


def _has_repeated_cases(scores: Sequence[Score]) -> bool:
    return len({(score.case, score.label) for score in scores}) < len(scores)


def _describe_design(study: Study, groups: Sequence[RunGroup]) -> Iterator[str]:
    yield from describe_folds(study, groups)
    if study.shared_settings:
        yield f"Rows whose label has no training settings use {', '.join(study.shared_settings)}."
