"""`RunGroup`: the runs that are pooled into one table row."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from convformer.reporting.metrics import DICE, Metric
from convformer.reporting.results.discovery import RunResult
from convformer.reporting.results.variant import ModelVariant
from convformer.reporting.statistics import Comparison, MetricSample
from convformer.runs.record import RunRecord
from convformer.runs.scores import Score


@dataclass(eq=False)
class RunGroup:
    """The runs of one model variant in one study. They differ only in seed and fold.

    Attributes:
        variant: The row's identity.
        results: The runs, with any status.
        pools_folds: Whether each fold scores other cases. Otherwise folds are replicates.
        comparison: The comparison of Dice with the row's baseline, with corrected p-values.
    """

    variant: ModelVariant
    results: list[RunResult]
    pools_folds: bool = False
    comparison: Comparison | None = None
    _samples: dict[Metric, MetricSample] = field(default_factory=dict, repr=False)

    @property
    def record(self) -> RunRecord:
        """The record of one run, which is a finished one if there is any."""
        return (self.finished_results or self.results)[0].record

    @cached_property
    def finished_results(self) -> list[RunResult]:
        """The results that have scores, sorted by seed and fold."""
        finished_results = (result for result in self.results if result.scores)
        return sorted(finished_results, key=lambda result: (result.seed, result.fold or 0))

    @cached_property
    def replicates(self) -> list[list[Score]]:
        """The score rows of each seed if `pools_folds`, or else of each run."""
        if not self.pools_folds:
            return [result.scores for result in self.finished_results]
        scores_by_seed: dict[int, list[Score]] = {}
        for result in self.finished_results:
            scores_by_seed.setdefault(result.seed, []).extend(result.scores)
        return list(scores_by_seed.values())

    @property
    def fold_count(self) -> int | None:
        """The value of `dataset.folds`, if the runs are folds of a cross-validation."""
        if self.results[0].fold is None or (self.variant.is_external and not self.pools_folds):
            return None
        return int(self.record.settings["dataset"].get("folds", 1))

    @cached_property
    def completeness(self) -> str | None:
        """The finished and the expected count, such as "2 of 5 folds"; None if all or none are."""
        seed_count = len({result.seed for result in self.results})
        expected_count = (self.fold_count or 1) * seed_count
        if not 0 < len(self.finished_results) < expected_count:
            return None
        unit = "folds" if seed_count == 1 else "runs"
        return f"{len(self.finished_results)} of {expected_count} {unit}"

    @property
    def lacks_cases(self) -> bool:
        """Whether a missing fold makes the means incomparable with those of other rows."""
        return self.pools_folds and self.completeness is not None

    @cached_property
    def has_extended_scores(self) -> bool:
        """Whether every finished run has the score columns that version 0.1.0 lacks."""
        return not any(math.isnan(result.scores[0].volume) for result in self.finished_results)

    @cached_property
    def phases(self) -> dict[str, str]:
        """The cardiac phase of each case that has one."""
        records = (result.record for result in self.finished_results)
        return {case: phase for record in records for case, phase in record.data.phases.items()}

    def get_sample(self, metric: Metric = DICE) -> MetricSample:
        """Return the values of `metric`, which are aggregated on first use."""
        if metric not in self._samples:
            self._samples[metric] = MetricSample.from_scores(
                self.replicates, metric.get_value, is_fixed=self.variant.is_external
            )
        return self._samples[metric]

    def format_run_counts(self) -> str:
        """Return the finished run count, then the count of each other status: "2, 1 failed"."""
        status_counts = Counter(result.status for result in self.results if not result.scores)
        other_counts = (f"{count} {status}" for status, count in status_counts.items())
        return ", ".join([str(len(self.finished_results)), *other_counts])
