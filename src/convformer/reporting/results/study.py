"""`Study`: the rows that can be compared, because they were scored on the same cases."""

from dataclasses import dataclass, field
from functools import cached_property

from convformer.reporting.options import SplitName
from convformer.reporting.results.discovery import RunResult
from convformer.reporting.results.group import RunGroup
from convformer.reporting.results.variant import ModelVariant
from convformer.runs.record import RunRecord


@dataclass(eq=False)
class Study:
    """The runs that share their data and their scored cases.

    Attributes:
        results: All of the runs.
        split: The split whose scores were read.
        pools_folds: Whether the runs are folds that each score other cases.
        groups: The rows to show, in table order.
        shared_settings: The labels of the settings that rows have unless their label differs.
        protocol_label: The scale, recipe and epoch count of the rows, where they share them.
        dataset_label: The data's display name, unique among the studies.
        file_prefix: The study's part of file names, unique among the studies.
        baseline: The row that the user chose to test all others against.
        shows_all_rows: Whether Table 1 includes ablations, because the user selected the rows or
            is tuning.
    """

    results: list[RunResult]
    split: SplitName = "test"
    pools_folds: bool = False
    groups: dict[ModelVariant, RunGroup] = field(default_factory=dict)
    shared_settings: tuple[str, ...] = ()
    protocol_label: str = ""
    dataset_label: str = ""
    file_prefix: str = ""
    baseline: RunGroup | None = None
    shows_all_rows: bool = False

    @property
    def record(self) -> RunRecord:
        """The record of one run, which is a trained one if there is any."""
        records = (result.record for result in self.results)
        return min(records, key=lambda record: record.external is not None)

    @cached_property
    def dataset_name(self) -> str:
        """The value of `dataset.name`."""
        return str(self.record.settings["dataset"]["name"])

    @cached_property
    def patient_count(self) -> int:
        """The number of patients in all splits; 0 if only some cases were scored."""
        return sum(len(names) for key, names in self.record.split.items() if key != "scored")

    @cached_property
    def class_names(self) -> list[str]:
        """The names of the foreground classes, or of the regions that were scored instead."""
        names = {
            score.label: score.class_name for result in self.results for score in result.scores
        }
        return [name for _, name in sorted((names or self.record.data.classes).items())]

    @property
    def design_label(self) -> str:
        """`protocol_label`, then the cross-validation that all rows share, and the split."""
        fold_counts = {
            group.fold_count
            for group in self.groups.values()
            if self.pools_folds or not group.variant.is_external
        }
        parts = [self.protocol_label]
        if len(fold_counts) == 1 and (fold_count := fold_counts.pop()):
            parts.append(f"{fold_count}-fold cross-validation")
        if self.split == "validation":
            parts.append("validation scores")
        return ", ".join(filter(None, parts))

    @property
    def title(self) -> str:
        """The display name of the data and the design."""
        return ", ".join(filter(None, [self.dataset_label, self.design_label]))

    @cached_property
    def distance_unit(self) -> str:
        """The unit of the distance metrics: "mm", "px", or "mm/px" if the cases differ."""
        return "/".join(sorted({score.unit for result in self.results for score in result.scores}))

    @cached_property
    def diagnoses(self) -> dict[str, str]:
        """The diagnosis of each patient for whom any run has recorded one."""
        records = (result.record for result in self.results)
        return {patient: name for r in records for patient, name in r.data.groups.items()}

    @property
    def ablations(self) -> list[RunGroup]:
        """The groups with a changed backbone or fix whose default was also run."""
        return [
            group
            for variant, group in self.groups.items()
            if variant.changes and variant.default in self.groups
        ]

    @property
    def primary_groups(self) -> list[RunGroup]:
        """Table 1's groups: all but the untagged ablations."""
        ablations = [] if self.shows_all_rows else self.ablations
        return [g for g in self.groups.values() if g.variant.tags or g not in ablations]

    @property
    def scored_groups(self) -> list[RunGroup]:
        """The groups with at least one finished run."""
        return [group for group in self.groups.values() if group.finished_results]

    @property
    def alpha_sweeps(self) -> dict[ModelVariant, list[RunGroup]]:
        """For each backbone–fix pair that was run with a non-default α, its groups sorted by α."""
        sweeps: dict[ModelVariant, list[RunGroup]] = {}
        for variant, group in self.groups.items():
            if variant.alpha is not None and (variant.is_alpha_variant or not variant.changes):
                sweeps.setdefault(variant.default, []).append(group)
        return {
            default_variant: sorted(groups, key=lambda group: group.variant.alpha or 0)
            for default_variant, groups in sweeps.items()
            if any(group.variant.changes for group in groups)
        }
