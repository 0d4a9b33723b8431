"""Draw all figures of all studies."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from convformer.errors import InputError
from convformer.reporting.figures.agreement import draw_agreement_figures
from convformer.reporting.figures.attention import draw_attention_figures
from convformer.reporting.figures.attention_profile import (
    MAX_IMAGE_COUNT,
    AttentionProfile,
    build_collapse_rows,
)
from convformer.reporting.figures.charts import draw_charts, draw_learning_curves
from convformer.reporting.figures.overlays import draw_overlays
from convformer.reporting.figures.style import MAX_SERIES_COUNT
from convformer.reporting.figures.writer import FigureWriter, SavedFigure
from convformer.reporting.options import ReportOptions
from convformer.reporting.pseudonyms import Pseudonymizer
from convformer.reporting.results import paper
from convformer.reporting.results.discovery import RunResult
from convformer.reporting.results.group import RunGroup
from convformer.reporting.results.study import Study
from convformer.reporting.results.variant import ModelVariant
from convformer.reporting.tables.notes import create_study_table
from convformer.reporting.tables.table import Table
from convformer.runs.dataset import load_run_dataset
from convformer.runtime.parallel import track_progress

log = logging.getLogger(__name__)

_COLLAPSE_NOTE = (
    f"Means over heads and up to {MAX_IMAGE_COUNT} test images, from each model's first seed. All "
    "but token similarity read each row's magnitudes, scaled to sum to 1, so that signed and "
    "softmax maps compare fairly."
)
_SKIP_CAUSE = "a scan, a mask or a checkpoint is missing, changed or unreadable."


@dataclass
class Gallery:
    """The output of `draw_figures`.

    Attributes:
        shows_errors: Whether `skip_messages` quote the errors, which can name files and patients.
        figures_by_study: The saved figures, by study title.
        collapse_tables: One table for each study with attention measurements.
        skip_messages: The description and the cause of each skipped figure.
    """

    shows_errors: bool = False
    figures_by_study: dict[str, list[SavedFigure]] = field(default_factory=dict)
    collapse_tables: list[Table] = field(default_factory=list)
    skip_messages: list[str] = field(default_factory=list)

    @contextmanager
    def skip_on_error(self, description: str) -> Iterator[None]:
        """Suppress `InputError` and `OSError`, and record that `description` was skipped."""
        try:
            yield
        except (InputError, OSError) as error:
            cause = str(error).splitlines()[0]
            log.warning("No %s: %s", description, cause)
            self.skip_messages.append(
                f"No {description}: {cause if self.shows_errors else _SKIP_CAUSE}"
            )


def draw_figures(
    studies: Sequence[Study],
    output_directory: Path,
    options: ReportOptions,
    pseudonymizer: Pseudonymizer,
) -> Gallery:
    """Save the figures of each study that has scores.

    A figure whose scans, masks or checkpoints cannot be read is skipped, with a warning. A report
    of the validation split has none of these figures, because they show test cases.
    """
    gallery = Gallery(shows_errors=options.show_names)
    for study in (study for study in studies if study.scored_groups):
        writer = FigureWriter(output_directory, study.file_prefix)
        draw_charts(writer, study)
        draw_agreement_figures(writer, study)
        # Any other scan can have a name burned into its pixels, or show a face.
        is_public = study.dataset_name == "phantom" or paper.uses_paper_dataset(study)
        shows_scans = is_public or options.show_scans or options.show_names
        profiles: list[AttentionProfile] = []
        for groups in track_progress(_split_groups(study), f"figures of {study.dataset_label}"):
            draw_learning_curves(writer, groups)
            if study.split != "test":
                continue
            reference = groups[-1].finished_results[0]
            results = _select_first_runs(groups, reference)
            subject = f"{groups[0].variant.backbone_label} on {study.title}"
            with gallery.skip_on_error(f"overlays or attention figures of {subject}"):
                dataset = load_run_dataset(reference.run)
                with gallery.skip_on_error(f"overlays of {subject}"):
                    draw_overlays(writer, results, dataset, pseudonymizer, shows_scans)
                with gallery.skip_on_error(f"attention figures of {subject}"):
                    profiles += draw_attention_figures(writer, results, dataset, shows_scans)
        gallery.figures_by_study[study.title] = writer.saved_figures
        if rows := build_collapse_rows(profiles):
            table = create_study_table("Attention collapse", study, [], rows, [], [_COLLAPSE_NOTE])
            gallery.collapse_tables.append(table)
    return gallery


def _split_groups(study: Study) -> list[list[RunGroup]]:
    """Return the trained, primary groups in sets of one backbone and one model input."""
    group_sets: dict[tuple[str, str], list[RunGroup]] = {}
    for group in study.primary_groups:
        if group.finished_results and not group.variant.is_external:
            key = (group.variant.backbone, repr(group.record.data.preprocessing))
            group_sets.setdefault(key, []).append(group)
    return [
        groups[start : start + MAX_SERIES_COUNT]
        for groups in group_sets.values()
        for start in range(0, len(groups), MAX_SERIES_COUNT)
    ]


def _select_first_runs(
    groups: Sequence[RunGroup], reference: RunResult
) -> dict[ModelVariant, RunResult]:
    """Return each group's first finished run with the test cases of `reference`, if it has one."""
    first_results: dict[ModelVariant, RunResult] = {}
    for group in groups:
        for result in group.finished_results:
            if not group.pools_folds or result.fold == reference.fold:
                first_results.setdefault(group.variant, result)
    return first_results
