"""Means, confidence intervals and significance tests over patients and training replicates.

A replicate is one complete set of scores from independent training: a seed, with its folds pooled
if they partition the cases, or else one seed and fold.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from operator import attrgetter

import numpy as np
from scipy import special, stats

from convformer.runs.scores import Score

RESAMPLE_COUNT = 2000
CONFIDENCE_LEVEL = 0.95
JACCARD_THRESHOLD = 0.65  # as in the ISIC 2018 challenge
# Above the rounding error of a Jaccard index that is derived from Dice, and below the distance from
# the threshold of any other ratio of pixel counts under 10^10.
_JACCARD_TOLERANCE = 1e-12

Interval = tuple[float, float]


@dataclass(frozen=True)
class MetricSample:
    """The values of one metric for one model variant. NaN values are excluded from every mean.

    Attributes:
        patients: The patient names.
        sums: The sum over each patient's cases, of shape (patients, replicates, classes).
        counts: The number of values in each sum, of the same shape.
        class_names: The names along the last axis.
        is_fixed: Whether the scores are of given masks, which do not vary with a seed.
    """

    patients: list[str]
    sums: np.ndarray
    counts: np.ndarray
    class_names: list[str] = field(default_factory=list)
    is_fixed: bool = False

    @classmethod
    def from_scores(
        cls,
        replicates: Sequence[Sequence[Score]],
        get_metric: Callable[[Score], float] = attrgetter("dice"),
        is_fixed: bool = False,
    ) -> "MetricSample":
        """Aggregate `get_metric(score)` over each replicate's score rows."""
        scores = [score for replicate in replicates for score in replicate]
        patients, patient_indices = _encode_values([score.patient for score in scores])
        class_names, class_indices = _encode_values([score.class_name for score in scores])
        replicate_indices = np.repeat(np.arange(len(replicates)), list(map(len, replicates)))
        indices = (patient_indices, replicate_indices, class_indices)
        values = np.fromiter(map(get_metric, scores), float)
        is_defined = ~np.isnan(values)
        sums, counts = np.zeros((2, len(patients), len(replicates), len(class_names)))
        np.add.at(sums, indices, np.where(is_defined, values, 0))
        np.add.at(counts, indices, is_defined)
        return cls(patients, sums, counts, class_names, is_fixed)

    def select_patients(self, patients: Collection[str]) -> "MetricSample":
        """Return the sample of those of its patients that are in `patients`."""
        indices = [index for index, patient in enumerate(self.patients) if patient in patients]
        selected = [self.patients[index] for index in indices]
        return replace(
            self, patients=selected, sums=self.sums[indices], counts=self.counts[indices]
        )

    def select_class(self, class_name: str) -> "MetricSample":
        """Return the sample of one class. Its mean is NaN if there are no scores of that class."""
        is_selected = np.array([name == class_name for name in self.class_names], bool)
        sums, counts = self.sums[..., is_selected], self.counts[..., is_selected]
        return replace(self, sums=sums, counts=counts, class_names=[class_name])

    @cached_property
    def replicate_means(self) -> np.ndarray:
        """The mean over cases and then over classes, for each replicate in which it is defined."""
        means = _average_last_axis(_divide_or_nan(self.sums.sum(0), self.counts.sum(0)))
        defined_means: np.ndarray = means[np.isfinite(means)]
        return defined_means

    @property
    def mean(self) -> float:
        """The mean of the replicate means."""
        return float(self.replicate_means.mean()) if self.replicate_means.size else math.nan

    @property
    def standard_deviation(self) -> float | None:
        """The sample standard deviation of the replicate means; None for a single replicate."""
        return float(self.replicate_means.std(ddof=1)) if self.replicate_means.size > 1 else None

    def compute_patient_means(self) -> np.ndarray:
        """Return the mean over cases, then classes, then replicates, of shape (patients,)."""
        return _average_classes_and_replicates(self.sums, self.counts)

    @cached_property
    def resampled_means(self) -> np.ndarray:
        """`mean` for each bootstrap resample of the patients, of shape (`RESAMPLE_COUNT`,)."""
        weights = _draw_patient_weights(len(self.patients))
        sums, counts = np.tensordot(weights, self.sums, 1), np.tensordot(weights, self.counts, 1)
        return _average_classes_and_replicates(sums, counts)


@dataclass(frozen=True)
class Comparison:
    """A paired comparison with a baseline, in the metric's unit.

    Attributes:
        gain: The mean minus the baseline's mean.
        confidence_interval: The lower and the upper bound of `gain`.
        patient_p_value: From Wilcoxon's signed-rank test on the patient means.
        seed_p_value: From Welch's t-test on the replicate means; NaN unless each sample that is
            not fixed has two replicates.
        has_replicates: Whether either sample has two replicates, so that `confidence_interval`
            includes the variation between them.
    """

    gain: float
    confidence_interval: Interval
    patient_p_value: float
    seed_p_value: float
    has_replicates: bool


def compute_confidence_interval(sample: MetricSample) -> Interval:
    """Return the bounds of `sample.mean` for a metric in 0–1; NaN for fewer than two patients."""
    interval = _compute_interval(sample.mean, sample.resampled_means, [sample])
    lower, upper = np.clip(interval, 0, 1).tolist()
    return lower, upper


def compare_samples(sample: MetricSample, baseline: MetricSample) -> Comparison | None:
    """Compare a metric in 0–1 on the common patients; return None if there are fewer than two."""
    if sample.patients != baseline.patients:
        patients = set(sample.patients) & set(baseline.patients)
        sample, baseline = sample.select_patients(patients), baseline.select_patients(patients)
    gains = sample.compute_patient_means() - baseline.compute_patient_means()
    if np.isfinite(gains).sum() < 2:
        return None
    gains = gains[np.abs(gains) > 0]  # excludes ties and NaN
    patient_p_value = stats.wilcoxon(gains).pvalue if gains.size else 1.0
    samples, gain = [sample, baseline], sample.mean - baseline.mean
    interval = _compute_interval(gain, sample.resampled_means - baseline.resampled_means, samples)
    lower, upper = np.clip(interval, -1, 1).tolist()
    standard_error, degrees_of_freedom = _estimate_replicate_error(samples)
    seed_p_value = math.nan
    if standard_error and all(s.is_fixed or s.replicate_means.size > 1 for s in samples):
        seed_p_value = 2 * special.stdtr(degrees_of_freedom, -abs(gain) / standard_error)
    has_replicates = any(s.replicate_means.size > 1 for s in samples)
    return Comparison(
        gain, (lower, upper), float(patient_p_value), float(seed_p_value), has_replicates
    )


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return Holm's step-down adjusted p-values. NaN stays NaN, and does not count as a test."""
    adjusted = np.array(p_values, float)
    order = np.argsort(adjusted)[: np.isfinite(adjusted).sum()]
    multipliers = np.arange(len(order), 0, -1)
    adjusted[order] = np.maximum.accumulate(adjusted[order] * multipliers).clip(max=1)
    return list(adjusted.tolist())


def compute_thresholded_jaccard(score: Score) -> float:
    """Return the Jaccard index in 0–1, or 0 if it is below `JACCARD_THRESHOLD`."""
    jaccard = score.dice / (2 - score.dice)
    return 0.0 if jaccard < JACCARD_THRESHOLD - _JACCARD_TOLERANCE else jaccard


def _compute_interval(
    estimate: float, resampled_estimates: np.ndarray, samples: Sequence[MetricSample]
) -> Interval:
    """Add the margins due to patients and due to replicates in quadrature, on each side.

    The patients' margins are those of the expanded percentile interval, because the plain one has
    93% coverage with 20 patients. The replicates' margin is that of a t-interval, because a
    bootstrap of two or three replicates underestimates it severalfold.
    """
    patient_count = len(samples[0].patients)
    # The estimate is NaN for a resample in which no patient has a defined score.
    distribution = resampled_estimates[np.isfinite(resampled_estimates)]
    if patient_count < 2 or not distribution.size:
        return math.nan, math.nan
    expansion = math.sqrt(patient_count / (patient_count - 1))
    tail_probability = special.ndtr(-expansion * _compute_t_quantile(patient_count - 1))
    bounds = np.quantile(distribution, [tail_probability, 1 - tail_probability])
    standard_error, degrees_of_freedom = _estimate_replicate_error(samples)
    replicate_margin = standard_error * _compute_t_quantile(degrees_of_freedom)
    lower_margin, upper_margin = np.hypot(bounds - estimate, replicate_margin)
    return estimate - lower_margin, estimate + upper_margin


def _estimate_replicate_error(samples: Sequence[MetricSample]) -> tuple[float, float]:
    """Return the standard error due to training of one mean, or of the difference of two.

    The second value is Welch's degrees of freedom. A sample with one replicate is assumed to vary
    as much as the other sample. If no sample has two replicates, the standard error is 0.
    """
    replicate_counts = [s.replicate_means.size for s in samples if not s.is_fixed]
    variances, degrees = [], []
    for sample in samples:
        if deviation := sample.standard_deviation:
            replicate_count = sample.replicate_means.size
            variances.append(deviation**2 * (1 / replicate_count + replicate_counts.count(1)))
            degrees.append(replicate_count - 1)
    if not variances:
        return 0.0, math.inf
    fractions = np.divide(variances, sum(variances))
    return math.sqrt(sum(variances)), float(1 / (fractions**2 / degrees).sum())


def _compute_t_quantile(degrees_of_freedom: float) -> float:
    return float(special.stdtrit(degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2))


@lru_cache(maxsize=1)
def _draw_patient_weights(patient_count: int) -> np.ndarray:
    """Return how often each resample contains each patient, of shape (resamples, patients).

    The seed is constant, so two samples of the same patients are resampled in pairs.
    """
    generator, weights = np.random.default_rng(0), np.zeros((RESAMPLE_COUNT, patient_count))
    for row in weights:
        np.add.at(row, generator.integers(max(1, patient_count), size=patient_count), 1)
    return weights


def _encode_values(values: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Return the sorted distinct values, and the index of each of `values` among them."""
    index_by_value = {value: index for index, value in enumerate(sorted(set(values)))}
    return list(index_by_value), np.fromiter(map(index_by_value.__getitem__, values), int)


def _average_classes_and_replicates(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """(..., replicates, classes) -> (...)."""
    return _average_last_axis(_average_last_axis(_divide_or_nan(sums, counts)))


def _divide_or_nan(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.divide(sums, counts, out=np.full(np.shape(sums), np.nan), where=counts > 0)


def _average_last_axis(values: np.ndarray) -> np.ndarray:
    """Like `np.nanmean(values, -1)`, without its warning for an all-NaN slice."""
    return _divide_or_nan(np.nansum(values, -1), np.isfinite(values).sum(-1))
